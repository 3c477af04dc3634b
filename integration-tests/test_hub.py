"""Downloads by the real binary. `python_shard/tests/test_hub_client.py` has the hub's many faults."""

import io
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load

import tiny_models
from harness import Server, environment, model_flags, run
from stand_in_hub import COMMIT, MODEL, WEIGHTS, StandInHub


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tiny_models.llama(tmp_path_factory.mktemp("published"), intermediate_size=3000)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(files, tmp_path):
    with StandInHub(files, tmp_path / "cache") as server:
        server.env = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 0}
        server.env |= {"HUGGINGFACE_HUB_CACHE": server.cache, "HF_HUB_CACHE": "", "HF_TOKEN": ""}
        yield server


def cached_weights(hub):
    return hub.storage / "snapshots" / COMMIT / WEIGHTS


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

    assert "HTTP Error 503" in server.log

    hub.stop()
    with Server(MODEL, env=hub.env) as server:
        assert server.complete("Hello", 5) == answer
    assert "Using the cached copy" in server.log


@pytest.mark.slow
def test_a_draft_model_is_checked_by_its_headers_and_then_downloaded(hub, llama):
    flags = ["--draft-model", MODEL, "--speculate", 2]
    assert run("check", *model_flags(llama, *flags), env=hub.env).status == 0
    assert not cached_weights(hub).exists()
    with Server(llama, *flags, env=hub.env) as server:
        server.complete("Hello", 8)
        assert server.metric("shardline_guessed_tokens_total") > 0
    assert cached_weights(hub).exists()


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


def test_the_variables_rank_as_in_the_hubs_client(hub, tmp_path):
    hub.token = "hf_sesame"
    variables = {"HF_TOKEN": hub.token, "HF_API_TOKEN": "", "HF_HUB_CACHE": tmp_path / "newer"}
    assert run("download-weights", MODEL, env=hub.env | variables).status == 0
    assert list((tmp_path / "newer").rglob(WEIGHTS))
    assert not hub.cache.exists()
    # The flag comes before both variables, and TGI's name for the token before the client's.
    variables |= {"HF_TOKEN": "hf_stale", "HF_API_TOKEN": hub.token, "HOME": tmp_path}
    flag = "--huggingface-hub-cache=~/cache"
    assert run("download-weights", MODEL, flag, env=hub.env | variables).status == 0
    assert cached_weights(hub).exists()


@pytest.mark.slow
def test_weights_arrive_through_xet(hub, tmp_path):
    """Xet's storage is a folder here, which `hf_xet` itself fills and reads."""
    storage, variables = f"local://{tmp_path}/xet", hub.env | {"HF_HUB_DISABLE_XET": 0}
    (tmp_path / WEIGHTS).write_bytes(hub.files[WEIGHTS])
    upload = (
        "import sys, hf_xet\n"
        "with hf_xet.XetSession().new_upload_commit(endpoint=sys.argv[1]) as commit:\n"
        "    upload = commit.start_upload_file(sys.argv[2])\n"
        "print(upload.result().xet_info.hash, end='')"
    )
    command = [sys.executable, "-c", upload, storage, tmp_path / WEIGHTS]
    xet_hash = subprocess.check_output(command, env=environment(variables), text=True)
    described = {"X-Xet-Hash": xet_hash, "X-Xet-Refresh-Route": f"{hub.url}/token"}
    token = {"X-Xet-Cas-Url": storage, "X-Xet-Access-Token": "any", "X-Xet-Token-Expiration": 2**32}
    hub.file_headers = lambda name: described if name == WEIGHTS else {}
    hub.intercept = lambda request: (200, token) if request.path == "/token" else None
    assert f"Downloading {MODEL}: 100%" in run("download-weights", MODEL, env=variables).stderr
    assert cached_weights(hub).read_bytes() == hub.files[WEIGHTS]
    assert hub.resumed_at == []


def test_an_adapter_beside_the_weights_needs_a_flag(hub):
    hub.files |= {"adapter_config.json": b"{}", "adapter_model.safetensors": b""}
    refused = run("check", *model_flags(MODEL), env=hub.env)
    assert refused.status == 1
    assert "`adapter_config.json`" in refused.last_line and "`--ignore-adapter`" in refused.last_line
    assert run("check", *model_flags(MODEL, "--ignore-adapter"), env=hub.env).status == 0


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
    hub.files |= carried | {"onnx/model.onnx_data": b"large", "train.jsonl": b"{}"}
    hub.token = "hf_sesame"
    hub.env["HF_API_TOKEN"] = hub.token
    flags = ["--method", "rtn", "--seq-len", 8, "--device", "cpu"]
    assert run("quantize", MODEL, tmp_path / "out", *flags, env=hub.env).status == 0
    assert {name: (tmp_path / "out" / name).read_bytes() for name in carried} == carried
    assert not [*hub.cache.rglob("*.onnx_data"), *hub.cache.rglob("*.jsonl")]
