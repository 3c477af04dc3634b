"""Wherever `huggingface_hub` gets a model, we do, and each of us can use what the other has cached."""

import hashlib
import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

import tiny_models
from shardline.problems import Problem, Problems
from shardline.proto import control_pb2 as control
from shardline.weights.sources import download, hub_client
from shardline.weights.sources.headers import open_source
from shardline.weights.sources.hub import HubModel
from shardline.weights.sources.wrappers import refuse_adapter
from stand_in_hub import COMMIT, CUT_BYTES, MODEL, WEIGHTS, StandInHub

NEWER = "beef" + "0" * 36
LOGIN_PAGE = (200, {"Content-Type": "text/html"}, b"<html>")
REFUSALS = {
    "401": (401, {"X-Error-Code": "RepoNotFound"}),
    "gated": (403, {"X-Error-Code": "GatedRepo"}),
    "403": (403,),
    "404": (404,),
    "429": (429, {"Retry-After": 300}),
    "503": (503,),
    "login page": LOGIN_PAGE,
    "other JSON": (200, {}, b"[]"),
    "redirect loop": (302, {"Location": "/"}),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tiny_models.llama(tmp_path_factory.mktemp("published"), intermediate_size=3000)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with StandInHub(files, tmp_path / "cache") as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_sesame")
        server.pauses = []
        clock = SimpleNamespace(**vars(time) | {"sleep": server.pauses.append})
        for module in (_http, file_download, hub_client):
            monkeypatch.setattr(module, "time", clock)
        server.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield server


def source_of(hub, **fields):
    return control.ModelSource(model_id=MODEL, hub_cache=str(hub.cache), **fields)


def check(hub, **fields):
    """Reads the headers, as `shardline check` does."""
    model, problems = HubModel(source_of(hub, **fields)), Problems()
    source = open_source(model, problems)
    problems.raise_first()
    refuse_adapter(source, [model])
    assert "model.norm.weight" in source.tensors
    return model


def fetch(hub, **fields):
    """Returns where the progress bar ended."""
    steps = []
    download.fetch_weights(source_of(hub, **fields), lambda label, total: steps.append)
    return sum(steps)


def weights_for_the_library(hub, revision="main"):
    found = huggingface_hub.hf_hub_download(
        MODEL, WEIGHTS, revision=revision, cache_dir=hub.cache, local_files_only=True
    )
    return Path(found).read_bytes()


def blob_of(hub):
    return hub.storage / "blobs" / hashlib.sha256(hub.files[WEIGHTS]).hexdigest()


def once(answer, applies):
    answers = [answer]
    return lambda request: answers.pop() if answers and applies(request) else None


@pytest.mark.parametrize("revision", ["main", "refs/pr/1", COMMIT])
def test_the_library_finds_what_we_downloaded(hub, revision):
    assert fetch(hub, revision=revision) == len(hub.files[WEIGHTS])
    assert weights_for_the_library(hub, revision) == hub.files[WEIGHTS]
    assert not huggingface_hub.scan_cache_dir(hub.cache).warnings


def test_we_find_what_the_library_downloaded(hub):
    huggingface_hub.snapshot_download(MODEL, cache_dir=hub.cache, endpoint=hub.url)
    hub.go_offline()
    assert check(hub).commit == COMMIT
    assert fetch(hub) == 0


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_cached_model_starts_at_once_whatever_the_hub_answers(hub, refusal, warnings):
    fetch(hub)
    hub.intercept = lambda request: REFUSALS[refusal]
    assert check(hub).commit == COMMIT
    assert not hub.pauses
    assert "Using the cached copy" in warnings[-1]


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ("401", "no such model"),
        ("gated", "is gated"),
        ("403", "was denied .status 403"),
        ("503", "answered with status 503"),
        ("login page", "login page"),
    ],
)
@pytest.mark.parametrize("was_checked", [False, True])
def test_without_the_weights_the_hubs_answer_is_the_cause(hub, refusal, cause, was_checked):
    if was_checked:
        check(hub)
    hub.intercept = lambda request: REFUSALS[refusal]
    with pytest.raises(Problem, match=cause):
        check(hub)


def test_a_cached_tokenizer_needs_neither_weights_nor_the_hub(hub):
    HubModel(source_of(hub), needs_weights=False)
    hub.stop()
    assert HubModel(source_of(hub), needs_weights=False).has("tokenizer.json")
    assert not hub.pauses


def test_a_deleted_branch_is_an_error_and_its_cached_commit_is_not(hub):
    fetch(hub)
    hub.intercept = lambda request: (404, {"X-Error-Code": "RevisionNotFound"})
    assert check(hub, revision=COMMIT).commit == COMMIT
    with pytest.raises(Problem, match="has no revision `main`"):
        check(hub)


def test_the_cached_branch_moves_only_when_the_new_weights_are_complete(hub):
    fetch(hub)
    old = hub.files[WEIGHTS]
    hub.head, hub.listed, hub.files[WEIGHTS] = NEWER, NEWER, old[:-4] + bytes(4)
    assert check(hub).commit == NEWER
    assert weights_for_the_library(hub) == old
    hub.faults = ["cut", 403]
    with pytest.raises(Problem):
        fetch(hub)
    assert weights_for_the_library(hub) == old
    fetch(hub)
    assert weights_for_the_library(hub) == hub.files[WEIGHTS] != old


def test_the_cached_commit_serves_where_only_the_newer_weights_are_refused(hub):
    fetch(hub)
    hub.head = hub.listed = NEWER
    hub.intercept = lambda request: (403,) if WEIGHTS in request.path else None
    assert check(hub).commit == COMMIT


def test_a_commit_that_keeps_the_weights_downloads_none(hub):
    fetch(hub)
    hub.head = hub.listed = NEWER
    hub.sent = 0
    fetch(hub)
    assert hub.sent < 1000
    assert (hub.storage / "refs/main").read_text() == NEWER


REQUESTS = {
    "listing": lambda request: "/api/" in request.path,
    "branch": lambda request: "/resolve/main/" in request.path,
    "metadata": lambda request: request.command == "HEAD" and WEIGHTS in request.path,
    "header": lambda request: not (request.headers["Range"] or "-").endswith("-"),
    "weights": lambda request: (request.headers["Range"] or "").endswith("-"),
}


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("kind", REQUESTS)
def test_every_request_is_retried_after_the_time_that_the_hub_names(hub, kind, status, warnings):
    hub.intercept = once((status, {"Retry-After": 35}), REQUESTS[kind])
    check(hub)
    fetch(hub)
    assert hub.pauses == [36]
    assert any("Waiting 36" in warning for warning in warnings)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_download_resumes_in_the_same_run_and_in_the_next(hub, honours_ranges):
    hub.honours_ranges = honours_ranges
    check(hub)
    hub.faults = ["cut", *[500] * 6, "cut"]
    with pytest.raises(Problem, match=r"stopped at 1\.05 MB"):
        fetch(hub)
    assert fetch(hub) == len(hub.files[WEIGHTS])
    assert hub.resumed_at[-2:] == [CUT_BYTES, CUT_BYTES * (2 if honours_ranges else 1)]
    assert weights_for_the_library(hub) == hub.files[WEIGHTS]
    assert not list(hub.cache.rglob("*.partial"))


def test_a_connection_that_never_delivers_is_given_up(hub):
    hub.intercept = lambda request: (200, {}, b"all of it", 0) if request.headers["Range"] else None
    with pytest.raises(Problem, match="keeps breaking"):
        check(hub)


def test_damage_is_found_on_arrival_and_in_the_cache(hub):
    hub.faults = ["damage"]
    with pytest.raises(Problem, match="arrived damaged"):
        fetch(hub)
    fetch(hub)
    blob_of(hub).write_bytes(hub.files[WEIGHTS][:-4] + bytes(4))
    with pytest.raises(Problem, match="in the cache is damaged") as damaged:
        fetch(hub)
    assert f"`{blob_of(hub)}`" in damaged.value.hint
    blob_of(hub).unlink()
    fetch(hub)
    assert weights_for_the_library(hub) == hub.files[WEIGHTS]


@pytest.mark.parametrize("kind", ["no size", "git's SHA-256", "weak ETag"])
def test_mirrors_describe_files_in_other_ways(hub, kind):
    git_hash = hashlib.sha256(b"blob %d\0" % len(hub.files[WEIGHTS]) + hub.files[WEIGHTS]).hexdigest()
    headers = {
        "no size": {"Content-Length": None},
        "git's SHA-256": {"ETag": f'"{git_hash}"'},
        "weak ETag": {"ETag": 'W/"1f-abc"'},
    }
    hub.file_headers = lambda name: headers[kind] if name == WEIGHTS else {}
    fetch(hub)
    fetch(hub)
    shutil.rmtree(hub.cache)
    check(hub)


def test_a_cdn_gets_no_token_and_its_address_stays_out_of_the_log(hub, warnings):
    with StandInHub(hub.files, hub.cache) as cdn:
        tokens, cdn.faults = set(), [503]
        cdn.intercept = lambda request: tokens.add(request.headers["Authorization"])
        redirect = {
            "Location": f"{cdn.url}/{MODEL}/resolve/main/{WEIGHTS}?Signature=secret",
            "X-Repo-Commit": COMMIT,
            "X-Linked-Etag": blob_of(hub).name,
            "X-Linked-Size": len(hub.files[WEIGHTS]),
        }
        hub.intercept = lambda request: (302, redirect) if WEIGHTS in request.path else None
        hub.token = "hf_sesame"
        check(hub)
        fetch(hub)
    assert tokens == {None}
    assert warnings and "secret" not in "".join(warnings)


def test_a_cache_without_links_holds_the_weights_once(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    fetch(hub)
    assert weights_for_the_library(hub) == hub.files[WEIGHTS]
    assert not blob_of(hub).exists()


def test_a_full_disk_is_refused_unless_it_has_no_size(hub, monkeypatch):
    disk = SimpleNamespace(total=10**9, free=0)
    monkeypatch.setattr(download, "shutil", SimpleNamespace(disk_usage=lambda path: disk))
    with pytest.raises(Problem, match="has 0 bytes free"):
        fetch(hub)
    disk.total = 0
    assert fetch(hub)


@pytest.fixture
def xet_hub(hub, tmp_path, monkeypatch):
    """Its weights are in Xet. The library's transfer is a stand-in, and all that follows it is real."""
    hf_xet = pytest.importorskip("hf_xet")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    (path := tmp_path / WEIGHTS).write_bytes(hub.files[WEIGHTS])
    headers = {
        "X-Xet-Hash": hf_xet.hash_files([str(path)])[0].hash,
        "X-Xet-Refresh-Route": f"{hub.url}/token",
    }
    hub.file_headers = lambda name: headers if name == WEIGHTS else {}
    hub.transfers, hub.real_transfer = [], file_download.xet_get

    def transfer(incomplete_path, **_):
        hub.transfers.append(incomplete_path.write_bytes(hub.files[WEIGHTS]))

    monkeypatch.setattr(file_download, "xet_get", transfer)
    return hub


def test_xet_files_go_through_the_library_and_its_shared_store(xet_hub):
    hub = xet_hub
    blob_of(hub).parent.mkdir(parents=True)
    (leftover := blob_of(hub).with_suffix(".0badf00d.incomplete")).write_text("of a killed run")
    assert fetch(hub) == len(hub.files[WEIGHTS])
    assert blob_of(hub).is_symlink()
    assert not leftover.exists()
    # The store's files are named after another hash than the blob, and are intact all the same.
    assert fetch(hub) == 0
    shutil.rmtree(hub.storage)
    fetch(hub)
    assert (len(hub.transfers), hub.resumed_at) == (1, [])
    assert weights_for_the_library(hub) == hub.files[WEIGHTS]


def test_plain_http_takes_over_where_xet_is_out_of_reach(xet_hub, monkeypatch, warnings):
    monkeypatch.setattr(file_download, "xet_get", xet_hub.real_transfer)
    assert fetch(xet_hub) == len(xet_hub.files[WEIGHTS])
    assert "because Xet failed" in warnings[-1]
    assert weights_for_the_library(xet_hub) == xet_hub.files[WEIGHTS]


@pytest.mark.parametrize("index", [f"{WEIGHTS}.index.json", "bf16/own.safetensors.index.json"])
def test_weights_in_a_subfolder_are_fetched_and_found_offline(hub, index):
    hub.files["bf16/part 1.safetensors"] = hub.files.pop(WEIGHTS)
    hub.files["onnx/other.safetensors"] = b"another model"
    hub.files[index] = json.dumps({"weight_map": {"model.norm.weight": "./bf16/part 1.safetensors"}}).encode()
    if "/" in index:
        config = json.loads(hub.files["config.json"]) | {"transformers_weights": index}
        hub.files |= {"config.json": json.dumps(config).encode(), WEIGHTS: b"stale"}
    check(hub)
    fetch(hub)
    hub.go_offline()
    folder = check(hub).folder
    assert list(folder.rglob("*.safetensors")) == [folder / "bf16/part 1.safetensors"]


def test_an_adapter_is_refused_online_and_from_the_cache(hub):
    hub.files["adapter_config.json"] = b"{}"
    fetch(hub)
    for _ in range(2):
        with pytest.raises(Problem, match="--ignore-adapter"):
            check(hub)
        hub.go_offline()


def test_a_repository_with_only_an_adapter_names_its_base_model(hub):
    hub.files = {
        "adapter_config.json": b'{"base_model_name_or_path": "a/b"}',
        "adapter_model.safetensors": b"",
    }
    for _ in range(2):
        with pytest.raises(Problem, match="only an adapter for `a/b`"):
            check(hub)
        hub.go_offline()
