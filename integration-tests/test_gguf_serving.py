"""GGUF through the real binary. `python_shard/tests/test_gguf.py` has the format's many cases."""

import json
import os
import signal
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

import gguf_files
from harness import SMOL, Server, model_flags, run
from outside_tools import conda_program, convert_to_gguf, succeed
from stand_in_hub import COMMIT, MODEL, StandInHub
from tiny_models import Reference, assert_matches

PROMPT = list(range(40, 90))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Gives a folder of variants, and the checkpoint that the Q8_0 one equals."""
    model = gguf_files.llama(tmp_path_factory.mktemp("original"), intermediate_size=32 * 400)
    folder = tmp_path_factory.mktemp("published")
    gguf_files.write(model, folder / "tiny-F32.gguf")
    gguf_files.write(model, folder / "Q8_0/tiny-Q8_0.gguf", "Q8_0", tensors_in_a_part=12)
    gguf_files.write(model, folder / "tiny-Q4_0.gguf", "Q4_0")
    (folder / "mmproj-F16.gguf").write_text("a vision tower")
    (folder / "config.json").write_text("{}")
    return folder, gguf_files.round_as(model, "Q8_0")


@pytest.fixture
def hub(repository, tmp_path):
    folder, _ = repository
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    with StandInHub(files, tmp_path / "cache") as server:
        server.env = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 0}
        server.env |= {"HUGGINGFACE_HUB_CACHE": server.cache, "HF_HUB_CACHE": "", "HF_TOKEN": ""}
        yield server


def cached(hub):
    snapshot = hub.storage / "snapshots" / COMMIT
    return sorted(str(path.relative_to(snapshot)) for path in snapshot.rglob("*.*"))


def test_check_lists_the_variants_and_serve_fetches_only_the_one_named(hub, repository):
    report = json.loads(run("check", *model_flags(MODEL, "--json"), env=hub.env).stdout)
    listed = [(each["name"], each["fits"], each["chosen"]) for each in report["variants"]]
    assert listed == [("F32", True, True), ("Q8_0", True, False), ("Q4_0", True, False)]
    assert hub.sent < sum(map(len, hub.files.values())) / 6
    assert not cached(hub)

    flags = ["--dtype", "float32", "--num-shard", 3]
    with Server(f"{MODEL}:q8_0", *flags, env=hub.env) as server:
        assert cached(hub) == sorted(name for name in hub.files if name.startswith("Q8_0/"))
        assert_matches(server, Reference(repository[1]), PROMPT, 8)
        expected = server.complete(PROMPT, 200)["token_ids"]
        stream = server.stream(PROMPT, 200).read(3)
        os.kill(server.shard_pid(1), signal.SIGKILL)
        assert [id for [choice] in stream.choices() for id in choice["token_ids"]] == expected
        server.wait_for_restarts(1)


@pytest.mark.slow
def test_the_cache_stands_in_for_the_hub(hub):
    refused = run("download-weights", MODEL, env=hub.env)
    assert "has 3 GGUF variants to choose from" in refused.last_line
    assert "no GGUF variant `Q5_0`" in run("check", *model_flags(f"{MODEL}:Q5_0"), env=hub.env).last_line
    assert run("download-weights", f"{MODEL}:Q4_0", env=hub.env).status == 0
    assert cached(hub) == ["tiny-Q4_0.gguf"]
    lines = run("check", *model_flags(f"{MODEL}:Q4_0"), env=hub.env).stdout.splitlines()
    assert [(line.split()[0], line.endswith("fits (chosen)")) for line in lines[:3]] == [
        ("F32", False),
        ("Q8_0", False),
        ("Q4_0", True),
    ]
    offline = hub.env | {"HF_HUB_OFFLINE": 1}
    assert (
        "`tiny/llama:F32` is not in the cache"
        in run("check", *model_flags(f"{MODEL}:F32"), env=offline).last_line
    )
    with Server(MODEL, env=offline) as server:
        assert len(server.complete("Hello", 3)["token_ids"]) == 3


@pytest.mark.slow
def test_serve_fetches_the_variant_that_it_chose(hub):
    with Server(MODEL, env=hub.env) as server:
        server.wait_for_log("Taking `tiny/llama:F32`")
    assert cached(hub) == ["tiny-F32.gguf"]


@pytest.mark.slow
def test_the_quantizer_refuses_a_gguf_file(repository, tmp_path):
    assert "is in GGUF" in run("quantize", repository[0] / "tiny-F32.gguf", tmp_path / "out").last_line


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_from_llama_cpp_s_tools_tokenizes_and_chats(tmp_path):
    original = tmp_path / "original"
    original.mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (original / name).symlink_to(hf_hub_download(SMOL, name))
    file = tmp_path / "smol-Q4_K_M.gguf"
    whole = convert_to_gguf(original, tmp_path / "smol.gguf", "f16")
    succeed(conda_program("llama-quantize", "llama.cpp"), whole, file, "Q4_K_M")
    tokenizer = tokenizers.Tokenizer.from_file(str(original / "tokenizer.json"))
    text = "It's  12345 o'clock,\n\n\tnaïve CamelCase 日本語 🙂 <|im_end|>" + Path(__file__).read_text()
    with Server(file) as server:
        assert [token["id"] for token in server.ok("/tokenize", {"inputs": text})] == tokenizer.encode(
            text
        ).ids
        question = [{"role": "user", "content": "What is the capital of France?"}]
        [choice] = server.ok("/v1/chat/completions", {"messages": question, "temperature": 0})["choices"]
        assert "Paris" in choice["message"]["content"]
        assert choice["finish_reason"] == "stop"
