"""The transformers back end, on tiny models of the types that transformers has."""

import pytest
import torch
import transformers
from in_process import PROMPT, assert_close, engine_of, loader_of, logits_of, problems_of

import every_type
import families
from shardline.distributed.collectives import Alone
from shardline.graph.trace import trace
from shardline.models.transformers.forward import Method
from shardline.problems import Problems
from shardline.proto.shard_pb2 import Admission, Blocks, Entry, Step
from tiny_models import Reference, edit_tensors, save

REFUSED = {"cpmant": "what it computes for a token depends on later tokens"}
# Each of these needs something of its own: a converter, tied layers, a wrapper, or one of the methods.
METHODS = {
    "ergo": Method.PAGED,
    "gemma3n": Method.PAGED,
    "longcat_flash": Method.PAGED,
    "mllama": Method.PAGED,
    "kimi_linear": Method.CHUNKS,
    "rwkv": Method.CHUNKS,
    "zamba": Method.TOKENS,
    "openai-gpt": Method.RECOMPUTED,
}


def graph_of(folder):
    return trace(loader_of(folder, Problems()).build(Alone.plan, Problems())[0])


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in METHODS else pytest.mark.slow) for name in every_type.DECODERS],
)
def test_every_decoder_is_served_and_right_or_refused_with_its_reason(tmp_path, name):
    reference = every_type.make(name, tmp_path)
    if name in REFUSED:
        assert REFUSED[name] in problems_of(tmp_path)["model_type"].message
        return
    assert not problems_of(tmp_path)
    with torch.no_grad():
        expected = reference(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0]
    assert_close(logits_of(tmp_path, ranks=2), expected, 1e-3)
    if name in METHODS:
        assert graph_of(tmp_path).torch_model.method == METHODS[name].value


def test_a_wrappers_text_model_is_served_and_its_tower_is_not_read(tmp_path, warnings):
    vision = families.VISION | {"model_type": "siglip_vision_model", "image_size": 32}
    config = transformers.LlavaConfig(
        text_config=families.BASE | {"model_type": "olmo2"}, vision_config=vision
    )
    model = save(config, tmp_path, torch.float32, "1GB", transformers.AutoModelForImageTextToText)
    expected = Reference(model, kind=transformers.AutoModelForImageTextToText).distributions(PROMPT)

    def spoil_the_rest(tensors):
        assert [
            tensor.fill_(torch.nan) for name, tensor in tensors.items() if "vis" in name or "modal" in name
        ]

    edit_tensors(model / "model.safetensors", spoil_the_rest)
    assert_close(logits_of(model), expected)
    assert not warnings


def test_experts_with_a_gate_of_their_own_run_one_by_one(tmp_path):
    reference = every_type.make("minimax_m3_vl_text", tmp_path)
    assert "experts" not in graph_of(tmp_path).op_names()
    with torch.no_grad():
        assert_close(logits_of(tmp_path, ranks=3), reference(torch.tensor([PROMPT])).logits[0])


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("t5", {}, "it is no decoder-only language model"),
        ("megatron-bert", {}, "depends on later tokens, as in an encoder"),
        ("ministral", {"head_dim": None}, "its own code fails on this config"),
        ("biogpt", {"max_position_embeddings": 1 << 21}, "`biogpt.embed_positions.weight` has more than"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_reason(tmp_path, family, changes, reason):
    families.make("olmo2", tmp_path)
    transformers.AutoConfig.for_model(family, **families.BASE | changes).save_pretrained(tmp_path)
    message = problems_of(tmp_path)["model_type"].message
    assert f'is "{family}"' in message
    assert reason in message
    assert "TypeError" not in message


def test_no_parameter_is_left_at_its_initial_value(tmp_path):
    gone = ["model.layers.1.self_attn.k_norm.weight", "model.layers.0.mlp.up_proj.weight"]
    edit_tensors(families.make("olmo2", tmp_path) / "model.safetensors", lambda all: [*map(all.pop, gone)])
    assert set(problems_of(tmp_path)) == set(gone)


def test_an_own_cache_is_planned_for_and_takes_no_other_dtype(tmp_path):
    model = families.make("bamba", tmp_path)
    cache = graph_of(model).own_cache
    # One layer has 2 KV heads of 6 dimensions, and the other 8 heads of 15 by 8 states.
    assert cache.token_bytes == 4 * 2 * 2 * 6
    assert cache.sequence_bytes > 4 * 8 * 15 * 8
    assert list(problems_of(model, kv_cache_dtype="int8")) == ["--kv-cache-dtype"]


def test_an_own_cache_is_freed_with_its_slot_and_shares_no_prefix(tmp_path):
    engine = engine_of(families.make("bamba", tmp_path), "native")
    blocks, admission = [Blocks(ids=[0, 1]), Blocks(ids=[0])], Admission(tokens=PROMPT[:20])
    whole = Entry(slot=1, admission=admission, new_blocks=blocks, count=20, sample=True)
    resumed = Entry(slot=2, admission=admission, new_blocks=blocks, start=16, count=4, sample=True)
    served, refused = engine.run(Step(entries=[whole, resumed]), may_admit=True).outcomes
    assert len(served.tokens) == 1
    assert "an admission starts at 0" in refused.error
    sequences = engine._torch_model._forward.sequences
    assert list(sequences) == [1]
    engine.run(Step(freed_slots=[1]), may_admit=True)
    assert not sequences
