"""Downloads, against a stand-in hub on loopback."""

import hashlib
import io
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load

import tiny_models
from harness import Server, model_flags, run

MODEL, COMMIT, WEIGHTS = "tiny/llama", "c0ffee" + "0" * 34, "model.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = re.match(r"/(api/models/)?([^/]+/[^/]+)/(?:revision|resolve)/([^/?]+)/?([^?]*)", self.path)
        if not route or route[2] != MODEL:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if route[3] not in ("main", hub.head):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route[1]:
            hub.on_listing()
            siblings = [{"rfilename": name} for name in hub.files]
            listing = {"id": MODEL, "sha": COMMIT, "pipeline_tag": "text-generation", "siblings": siblings}
            return self.answer(200, {}, json.dumps(listing).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        content = hub.files[route[4]]
        headers = {"X-Repo-Commit": hub.head, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not wanted:
            return self.answer(200, headers, content)
        start, end = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        body = content[start:end]
        if wanted[2]:
            return self.answer(206, headers, body)
        hub.resumed_at.append(start)
        fault = hub.faults.pop(0) if hub.faults else None
        if isinstance(fault, int):
            return self.answer(fault, {})
        self.answer(
            206, headers, body[:-1] + b"?" if fault == "damage" else body, 1 << 20 if fault == "cut" else None
        )

    do_HEAD = do_GET

    def answer(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body[:sent])
            self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tiny_models.llama(tmp_path_factory.mktemp("published"), intermediate_size=3000)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(files, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.token, server.faults, server.resumed_at, server.sent = (
            dict(files),
            None,
            [],
            [],
            0,
        )
        server.on_listing = lambda: None
        server.head, server.cache = COMMIT, tmp_path / "cache"
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path / "home"}
        server.env |= {"HUGGINGFACE_HUB_CACHE": server.cache, "HF_TOKEN": "", "HF_HUB_OFFLINE": 0}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def cached_weights(hub):
    return hub.cache / "models--tiny--llama" / "snapshots" / COMMIT / WEIGHTS


def test_check_reads_only_headers_and_serve_then_downloads(hub):
    assert run("check", *model_flags(MODEL), env=hub.env).status == 0
    assert hub.sent < len(hub.files[WEIGHTS]) / 10
    assert not cached_weights(hub).exists()
    offline = run("check", *model_flags(MODEL), env=hub.env | {"HF_HUB_OFFLINE": 1})
    assert (
        offline.last_line
        == f"Error: DownloadError: `{WEIGHTS}` is not in the cache, and `HF_HUB_OFFLINE` is set"
    )

    hub.faults = ["cut", 503]
    with Server(MODEL, env=hub.env) as server:
        answer = server.complete("Hello", 5)
        assert (server.ok("/info")["model_sha"], server.ok("/info")["model_pipeline_tag"]) == (
            COMMIT,
            "text-generation",
        )
    assert f"Downloading {MODEL}: 100%" in server.log
    assert hub.resumed_at == [0, 1 << 20, 1 << 20]

    hub.shutdown()
    hub.socket.close()
    with Server(MODEL, env=hub.env) as server:
        assert server.complete("Hello", 5) == answer
    assert "Using the cached copy" in server.log


def test_a_branch_that_is_ahead_of_its_listing_is_fetched_whole(hub):
    """As behind a mirror whose listing lags, when another program has cached a few of the older files."""
    assert run("check", *model_flags(MODEL), env=hub.env).status == 0
    cached_weights(hub).with_name("generation_config.json").unlink()
    hub.head = "beef" + "0" * 36
    with Server(MODEL, env=hub.env) as server:
        assert server.ok("/info")["model_sha"] == hub.head
    assert run("check", *model_flags(MODEL), env=hub.env | {"HF_HUB_OFFLINE": 1}).status == 0


def test_the_hub_is_asked_once_and_while_torch_is_imported(hub, tmp_path):
    # The import of torch and the listing each wait for the other, at a named pipe.
    os.mkfifo(meeting := tmp_path / "meeting")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "class Waiter:\n"
        "    def find_spec(name, *_):\n"
        f"        if name == 'torch': open({str(meeting)!r}).read(); Waiter.find_spec = lambda *_: None\n"
        "sys.meta_path.insert(0, Waiter)\n"
    )
    listings = []
    hub.on_listing = lambda: listings.append(meeting.write_text("") if not listings else None)
    with Server(MODEL, env=hub.env | {"PYTHONPATH": tmp_path}) as server:
        assert "Downloaded" in server.log
    assert len(listings) == 1


def test_a_pickle_is_checked_by_range_too(hub):
    torch.save(load(hub.files.pop(WEIGHTS)), pickled := io.BytesIO())
    hub.files["pytorch_model.bin"] = pickled.getvalue()
    assert run("check", *model_flags(MODEL), env=hub.env).status == 0
    assert hub.sent < len(pickled.getvalue()) / 3


def test_a_download_resumes_in_the_next_run(hub):
    hub.faults = ["cut", 403]
    assert run("download-weights", MODEL, env=hub.env).last_line.startswith("Error: DownloadError: ")
    assert run("download-weights", MODEL, env=hub.env).status == 0
    assert hub.resumed_at == [0, 1 << 20, 1 << 20]
    assert cached_weights(hub).read_bytes() == hub.files[WEIGHTS]
    assert not list(hub.cache.rglob("*.partial"))
    cached_weights(hub).write_bytes(hub.files[WEIGHTS][:-4] + bytes(4))
    assert f"`{WEIGHTS}` in the cache is damaged" in run("download-weights", MODEL, env=hub.env).last_line


def test_a_checksum_that_differs_is_refused(hub):
    hub.faults = ["damage"]
    ended = run("download-weights", MODEL, env=hub.env)
    assert ended.last_line.startswith(f"Error: DownloadError: `{WEIGHTS}` arrived damaged")
    assert not cached_weights(hub).exists()


def test_a_broken_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = json.dumps(
        json.loads(hub.files["config.json"]) | {"num_hidden_layers": 3}
    ).encode()
    assert (
        "`model.layers.2.self_attn.q_proj.weight` is missing"
        in run(*model_flags(MODEL), env=hub.env).last_line
    )
    assert hub.resumed_at == []


def test_a_gated_model(hub):
    hub.token = "hf_sesame"
    refused = run(*model_flags(MODEL), env=hub.env)
    assert refused.last_line == f"Error: DownloadError: `{MODEL}` is gated, and access was denied"
    assert "HF_TOKEN" in refused.stderr
    allowed = run("download-weights", MODEL, env=hub.env | {"HF_TOKEN": hub.token, "LOG_LEVEL": "debug"})
    assert allowed.status == 0
    assert hub.token not in allowed.stderr
    # What is cached needs no token.
    assert run("check", *model_flags(MODEL), env=hub.env).status == 0


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--model-id", "tiny/lama"], {}, "`tiny/lama` is not a folder, and the hub has no such model"),
        (["--revision", "v9"], {}, "has no revision `v9`"),
        ([], {"HF_HUB_OFFLINE": 1}, "not a folder or in the cache"),
    ],
)
def test_a_model_that_cannot_be_had(hub, flags, variables, cause):
    ended = run(*model_flags(MODEL, *flags), env=hub.env | variables)
    assert ended.last_line.startswith("Error: DownloadError: ")
    assert cause in ended.last_line


@pytest.mark.slow
def test_quantize_fetches_what_it_carries_and_nothing_else(hub, tmp_path):
    carried = {"LICENSE": b"Ours", "additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
    hub.files |= carried | {"onnx/model.onnx_data": b"large"}
    flags = ["--method", "rtn", "--seq-len", 8, "--device", "cpu"]
    assert run("quantize", MODEL, tmp_path / "out", *flags, env=hub.env).status == 0
    assert {name: (tmp_path / "out" / name).read_bytes() for name in carried} == carried
    assert not list(hub.cache.rglob("*.onnx_data"))
