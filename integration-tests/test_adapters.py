"""LoRA adapters, against `peft`."""

import json
import os
import shutil
import signal
from importlib.util import find_spec

import grpc
import pytest
import torch

import families
import quantized_models as formats
import tiny_adapters
import tiny_models
from harness import Server, in_parallel, model_flags, run
from shardline.client import Client, ShardlineError
from tiny_adapters import EVERY_LINEAR, KINDS, NEW_TOKENS, make_kinds
from tiny_models import Reference, echoed_logprobs, edit_json, edit_tensors

slow = pytest.mark.slow
PROMPT = [256, 3, 70, *range(40, 75)]
DORA = EVERY_LINEAR | {"use_dora": True}
STACKED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def assert_all_match(server, references, count=6, prompt=PROMPT):
    """They all run side by side."""
    with server.held():
        calls = {name: server.send("/v1/completions", body(name, count, prompt)) for name in references}
    for name, call in calls.items():
        reply = json.load(call.getresponse())
        call.close()
        assert "choices" in reply, reply
        (choice,), reference = reply["choices"], references[name]
        expected = reference.distributions(prompt + choice["token_ids"])
        assert choice["token_ids"] == expected[len(prompt) - 1 : -1].argmax(1).tolist(), name
        error = (echoed_logprobs(choice) - reference.logprobs(prompt + choice["token_ids"])).abs().max()
        assert error < 1e-3, name


def body(name, count, prompt=PROMPT):
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 1, "echo": True}
    return {"model": name, "prompt": prompt, "max_tokens": count} | fields


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def kinds(llama, root):
    references, flag = make_kinds(llama, root, KINDS)
    return references | {"tgi": Reference(llama)}, flag


@pytest.fixture(scope="module")
def server(llama, kinds):
    flags = ["--max-loras", 5, "--allow-runtime-lora", "--grpc-port", 0, "--max-batch-prefill-tokens", 50]
    with Server(llama, "--lora-adapters", kinds[1], "--num-shard", 3, *flags) as server:
        yield server


def test_every_kind_matches_peft_on_three_shards_with_fewer_slots_than_adapters(server, kinds):
    assert_all_match(server, kinds[0])


@slow
@pytest.mark.parametrize(
    "flags",
    [[], ["--kernels", "reference"], ["--num-shard", 2, "--collective", "gloo"], ["--speculate", 3]],
    ids=str,
)
def test_every_kind_matches_peft(llama, kinds, flags):
    with Server(llama, "--lora-adapters", kinds[1], *flags) as server:
        assert_all_match(server, kinds[0])


@slow
@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_the_triton_kernels_match_peft(tmp_path, name):
    base = tiny_models.llama(tmp_path / "base") if name == "llama" else families.make(name, tmp_path / "base")
    chosen = ["patterns", "dora", "tables", "added-tokens"]
    kinds = {kind: KINDS[kind] for kind in chosen} if name == "llama" else {"experts": STACKED}
    references, flag = make_kinds(base, tmp_path, kinds)
    flags = ["--kernels", "triton", "--max-batch-size", 5, "--num-shard", 2]
    with Server(base, "--lora-adapters", flag, *flags) as server:
        assert_all_match(server, references | {"tgi": Reference(base)}, 2, PROMPT[:9])
        assert server.status()["warnings"] == []


@slow
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("scattered", [False, True], ids=["plain", "act-order"])
def test_every_kind_matches_peft_on_a_gptq_base(tmp_path, shards, scattered):
    dense = tiny_models.llama(tmp_path / "dense", hidden_size=96, intermediate_size=112, head_dim=16)
    quantization = {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": scattered, "sym": False}
    formats.quantize(
        dense, tmp_path / "gptq", formats.gptq(4, 16, scattered=scattered), quantization=quantization
    )
    references, flag = make_kinds(dense, tmp_path, KINDS)
    with Server(tmp_path / "gptq", "--lora-adapters", flag, "--num-shard", shards) as server:
        assert_all_match(server, references)


@slow
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize(
    "name", ["gpt2", "phi3-short", "qwen2", "qwen3_5", "mixtral", "qwen3_5_moe", "gpt_oss"]
)
def test_fused_targets_biases_and_experts_match_peft(tmp_path, name, shards):
    base = tiny_models.gpt2(tmp_path / "base") if name == "gpt2" else families.make(name, tmp_path / "base")
    kinds = {"lora": EVERY_LINEAR, "dora": DORA, "biases": EVERY_LINEAR | {"bias": "lora_only"}}
    if name in ("mixtral", "qwen3_5_moe", "gpt_oss"):
        kinds = {"both": STACKED, "down": STACKED | {"target_parameters": ["experts.down_proj"], "r": 3}}
    references, flag = make_kinds(base, tmp_path, kinds)
    with Server(base, "--lora-adapters", flag, "--num-shard", shards) as server:
        assert_all_match(server, references | {"tgi": Reference(base)}, prompt=PROMPT[:20])


def test_an_answer_has_the_same_bits_beside_others_after_their_prompt_and_after_a_kill(server):
    def answer(name):
        return server.stream(PROMPT, 300, model=name, temperature=1, seed=7)

    def flat(stream):
        return [(each["token_ids"], each["logprobs"]["token_logprobs"]) for (each,) in stream.choices()]

    names = ["dora", "rslora", "tables", "tgi"]
    alone = [flat(answer(name)) for name in names]
    assert len({json.dumps(each) for each in alone}) == len(names)
    restarts = server.status()["restarts"]
    streams = in_parallel(lambda name: answer(name).read(3), names)
    os.kill(server.shard_pid(1), signal.SIGKILL)
    assert [flat(stream) for stream in streams] == alone
    server.wait_for_restarts(restarts + 1)


def test_cached_blocks_are_shared_only_within_one_adapter(server):
    def cached(name):
        usage = server.ok("/v1/completions", {"model": name, "prompt": [9] * 70, "max_tokens": 1})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(name) > 0 for name in ("plain", "dora", "tgi", "plain")] == [False, False, False, True]


def test_every_route_chooses_the_adapter_and_refuses_an_unknown_name(server, llama):
    messages, limit = [{"role": "user", "content": "Hi"}], {"max_tokens": 8, "temperature": 0}
    routes = {
        "/v1/chat/completions": (
            {"messages": messages},
            lambda reply: reply["choices"][0]["message"]["content"],
        ),
        "/v1/messages": ({"messages": messages}, lambda reply: reply["content"][0]["text"]),
        "/v1/responses": ({"input": "Hi"}, lambda reply: reply["output"][0]["content"][0]["text"]),
    }
    texts = set()
    for route, (fields, text_of) in routes.items():
        reply = server.ok(route, fields | limit | {"model": "dora"})
        assert reply["model"] == "dora"
        texts.add(text_of(reply))
        assert server.request(route, fields | limit | {"model": "dorra"}).status == 404
        assert text_of(server.ok(route, fields | limit | {"model": str(llama)})) not in texts
    with Client(server.grpc_target) as client:
        texts.add(client.generate(messages, max_new_tokens=8, model="dora").text)
        with pytest.raises(ShardlineError) as refusal:
            client.generate("Hi", model="dorra")
    assert refusal.value.code == grpc.StatusCode.NOT_FOUND
    assert len(texts) == 1

    def tgi(name):
        return server.request(
            "/generate", {"inputs": "Hi", "parameters": {"adapter_id": name, "max_new_tokens": 8}}
        )

    assert (
        tgi("dora").json["generated_text"] == server.complete("Hi", 8, model="dora", ignore_eos=False)["text"]
    )
    assert tgi("dorra").status == 404
    listed = server.ok("/v1/models")["data"]
    assert [(each["id"], each.get("parent")) for each in listed] == [
        (str(llama), None),
        *((name, str(llama)) for name in sorted(KINDS)),
    ]
    assert server.ok("/v1/models/dora")["id"] == "dora"
    assert server.request("/v1/models/dorra").json["error"]["code"] == "model_not_found"


def test_added_tokens_belong_to_their_adapter_alone(server, kinds):
    def ids(name):
        return [token["id"] for token in server.ok("/tokenize", {"inputs": NEW_TOKENS[-1], "model": name})]

    assert ids("added-tokens") == [256, 266]
    assert max(ids("plain")) == 256
    assert_all_match(server, {"added-tokens": kinds[0]["added-tokens"]}, prompt=[256, 266, 5, 264])
    assert server.request("/v1/completions", body("plain", 1, [266])).status == 422
    assert max(server.complete("a", 200, model="plain", temperature=50, seed=1)["token_ids"]) < 263
    for name in ("added-tokens", "plain", "tgi"):
        pattern = {"type": "regex", "value": "[ab]{5}"}
        assert (
            len(server.complete("a", 9, model=name, ignore_eos=False, response_format=pattern)["text"]) == 5
        )


def test_an_adapter_is_loaded_and_unloaded_at_run_time(server, llama, tmp_path):
    def load(folder, **fields):
        return server.request(
            "/v1/load_lora_adapter", {"lora_name": "late", "lora_path": str(folder)} | fields
        )

    first, second = (tiny_adapters.make(llama, tmp_path / str(seed), seed, **DORA) for seed in (20, 21))
    assert load(tmp_path / "20").status == 200
    # The files have been held open, so neither this nor a restart loses the adapter.
    shutil.rmtree(tmp_path / "20")
    restarts = server.status()["restarts"]
    os.kill(server.shard_pid(0), signal.SIGKILL)
    assert_all_match_after_restart(server, restarts, {"late": first})
    assert "is taken" in load(tmp_path / "21").text
    assert load(tmp_path / "21", load_inplace=True).status == 200
    assert_all_match(server, {"late": second})

    tiny_adapters.make(llama, tmp_path / "wide", **EVERY_LINEAR, r=300)
    for folder, cause in [
        (tmp_path / "wide", "--max-lora-rank"),
        (tmp_path / "absent", "adapter_config.json"),
    ]:
        refusal = load(folder, lora_name="other")
        assert (refusal.status, cause in refusal.text) == (400, True), refusal.text
    stream = server.stream(PROMPT, 200, model="late").read(2)
    for status in (200, 404):
        assert server.request("/v1/unload_lora_adapter", {"lora_name": "late"}).status == status
    assert len(stream.all()) == 200
    assert server.request("/v1/completions", body("late", 1)).status == 404


def assert_all_match_after_restart(server, restarts, references):
    server.wait_for_restarts(restarts + 1)
    assert_all_match(server, references)


def test_without_adapters_any_model_name_is_served_and_no_adapter_is(tiny_server):
    assert tiny_server.request("/v1/completions", body("any name", 1)).status == 200
    assert tiny_server.request("/generate", {"inputs": "a", "parameters": {"adapter_id": "x"}}).status == 404
    refusal = tiny_server.request("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "b"})
    assert (refusal.status, "--allow-runtime-lora" in refusal.text) == (404, True)


@slow
def test_an_adapters_folder_as_the_model_is_served_on_its_base(llama, kinds, root):
    with Server(root / "dora") as server:
        assert_all_match(server, {"any name": kinds[0]["dora"], str(llama): kinds[0]["tgi"]})
        assert [each["id"] for each in server.ok("/v1/models")["data"]] == [str(root / "dora"), str(llama)]


def test_check_names_each_adapter_that_cannot_be_served_whole(llama, kinds, root, tmp_path):
    def changed(name, config=None, tensors=None):
        folder = shutil.copytree(root / "plain", tmp_path / name)
        edit_json(folder / "adapter_config.json", **config or {})
        edit_tensors(folder / "adapter_model.safetensors", tensors or (lambda _: None))
        return f"{name}={folder}"

    key = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    faults = {
        "pissa": ("init_lora_weights", {"init_lora_weights": "pissa"}, None),
        "alora": ("alora_invocation_tokens", {"alora_invocation_tokens": [1]}, None),
        "prompt": ("peft_type", {"peft_type": "PROMPT_TUNING"}, None),
        "half": ("q_proj", None, lambda all: all.pop(key)),
        "stray": ("layers.7", None, lambda all: all.update({key.replace(".0.", ".7."): all[key].clone()})),
        "other-width": ("q_proj", None, lambda all: all.update({key: torch.ones(4, 50)})),
        "empty": ("no tensors", None, dict.clear),
    }
    flag = ",".join(changed(name, config, tensors) for name, (_, config, tensors) in faults.items())
    ended = run("check", "--json", *model_flags(llama, "--lora-adapters", f"{flag},good={root / 'dora'}"))
    messages = [problem["message"] for problem in json.loads(ended.stdout)["problems"]]
    assert len(messages) == len(faults), messages
    for name, (cause, *_) in faults.items():
        assert any(f"`{name}`" in message and cause in message for message in messages), (name, messages)
