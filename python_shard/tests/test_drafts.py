"""Each proposer's logits against transformers', and the engine's tokens with and without its drafts."""

import copy

import pytest
import torch
import transformers
from in_process import ALONE, PROMPT, assert_close, backend_of, loader_of, on_threads
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

import families
import full_size
import tiny_drafts
import tiny_models
from quantized_models import V4_SIZES, as_deepseek_v4
from shardline.backends.registry import BACKENDS
from shardline.engine.engine import Engine, Extras
from shardline.graph.cache import RECURRENT
from shardline.graph.inputs import Capacity
from shardline.memory import speeds
from shardline.memory.kv_cache import CacheSizes
from shardline.models.assembly import Drafting, assemble
from shardline.models.drafts.draft import Proposer
from shardline.probe import findings
from shardline.problems import Problems
from shardline.proto import control_pb2 as control
from shardline.proto import shard_pb2 as protocol
from tiny_models import Reference

DEPTH, KNOWN = 3, PROMPT[:21]
# A strong bias makes a random draft agree with a random model, though not always.
FEW = {"logit_bias": {70: 30, 71: 29}}


class Stream:
    """One sequence in an engine with a proposer. It keeps the logits that the draft tokens are drawn from."""

    def __init__(self, path, proposer, draft=None, kernels="native", collective=ALONE):
        loader, its_loader = loader_of(path, Problems()), draft and loader_of(draft, Problems())
        built = loader.build(collective.plan, Problems())
        assembly = assemble(loader, *built, drafting=Drafting(proposer, DEPTH, its_loader))
        backend, capacity = backend_of(kernels, collective), Capacity(16, 2, 64)
        backend.load(assembly.weights, lambda count: None)
        backend.choose_kernels(assembly.graph, capacity)
        companion = backend.companion(2)
        companion.choose_kernels(assembly.draft.graph, assembly.draft.capacity(capacity))
        self.assembly, self._groups = assembly, assembly.graph.groups
        extras = Extras(draft=(assembly.draft, companion), spare_states=assembly.spare_states)
        self._engine = Engine(backend, assembly.graph, capacity, dict.fromkeys(self._groups, 8), extras)
        self._engine.warm_up()
        sampler, self.draft_logits = self._engine._speculator.proposer.runner.sampler, []
        sample = sampler.sample
        sampler.sample = lambda logits, rows: (
            self.draft_logits.append(logits[0].cpu().clone()) or sample(logits, rows)
        )

    def _run(self, **entry):
        (outcome,) = self._engine.run(protocol.Step(entries=[protocol.Entry(**entry)]), True).outcomes
        assert not outcome.error
        self.tokens += [token.id for token in outcome.tokens]
        return outcome

    def begin(self, **sampling):
        self.tokens = list(KNOWN)
        table = range(64 // self._engine.block_size)[::-1]
        blocks = [protocol.Blocks(ids=[1] if group == RECURRENT else table) for group in self._groups]
        admission = protocol.Admission(tokens=KNOWN, sampling=protocol.Sampling(**sampling))
        self._run(admission=admission, new_blocks=blocks, count=13)
        self._run(start=13, count=8, sample=True)
        return self

    def decode(self, propose=DEPTH):
        self.draft_logits.clear()
        return self._run(start=len(self.tokens) - 1, count=1, sample=True, propose=propose)


def mtp_of(path, model):
    """Gives the head as a function of `[1, tokens]` ids and `[1, tokens, hidden]` states."""
    if model.config.model_type in ("glm4_moe", "deepseek_v3"):
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
        head = MtpModel.from_pretrained(model)
        return lambda ids, states: head.forward_layer(0, states, torch.arange(ids.shape[1])[None], None, ids)
    # transformers leaves these heads out. The layer and the norms are those of a model with one layer.
    is_qwen = model.config.model_type.startswith("qwen")
    config, stored = copy.deepcopy(model.config), load_file(path / "model.safetensors")
    config.num_hidden_layers, config.layer_types = 1, config.layer_types[-1:]
    if not is_qwen:
        config.mlp_layer_types, config.indexer_types = ["sparse"], ["full"]
    names = tiny_drafts.QWEN_NAMES if is_qwen else tiny_drafts.LAYER_NAMES
    embedding_norm, hidden_norm, last_norm, join = (stored.pop(f"{name}.weight") for name in names)
    at = "mtp.layers.0." if is_qwen else "model.layers.2."
    weights = {name.replace(at, "layers.0."): each for name, each in stored.items() if name.startswith(at)}
    weights |= {"norm.weight": last_norm, "embed_tokens.weight": model.model.embed_tokens.weight}
    own, found = type(model.model).from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not found["missing_keys"] and not found["unexpected_keys"]

    def normed(weight, x):
        return torch.func.functional_call(own.norm, {"weight": weight}, x)

    def head(ids, states):
        both = torch.cat([normed(embedding_norm, own.embed_tokens(ids)), normed(hidden_norm, states)], -1)
        return own(inputs_embeds=both @ join.T, use_cache=False).last_hidden_state

    return head


@pytest.mark.parametrize("name", ["glm4_moe", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "qwen3_5"])
@torch.no_grad()
def test_an_mtp_heads_logits_match(tmp_path, name):
    path = tiny_drafts.with_mtp(name, tmp_path)
    stream, model = Stream(path, Proposer.MTP).begin(), Reference(path).model
    head = mtp_of(path, model)
    for _ in range(3):
        ids = torch.tensor([stream.tokens])
        assert stream.decode().proposed == DEPTH
        states, ids = model.model(ids[:, :-1], use_cache=False).last_hidden_state, ids[:, 1:]
        for found in stream.draft_logits:
            state = head(ids, states)[:, -1:]
            expected = model.lm_head(state)[0]
            assert_close(found[None], expected)
            states, ids = torch.cat([states, state], 1), torch.cat([ids, expected.argmax(1)[None]], 1)


def streams_and_logits(decoder, lm_head, ids):
    """Gives DeepSeek-V4's last `[1, tokens, streams, hidden]`, and the last token's `[1, vocabulary]`."""
    seen = []
    with decoder.hc_head.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        logits = lm_head(decoder(ids, use_cache=False).last_hidden_state[:, -1])
    return seen[0], logits


def v4_mtp_of(path, model):
    """transformers leaves this head out. It is a model of one layer, with other streams to start from."""
    config, stored = copy.deepcopy(model.config), load_file(path / "model.safetensors")
    config.num_hidden_layers, config.layer_types, config.mlp_layer_types = 1, ["sliding_attention"], ["moe"]
    head = {name.removeprefix("mtp.0."): each for name, each in stored.items() if name.startswith("mtp.0.")}
    of_token, of_streams = (
        (head.pop(f"{side}norm.weight"), head.pop(f"{side}_proj.weight")) for side in "eh"
    )
    weights = {
        name: head.pop(name) for name in ("norm.weight", "hc_head_fn", "hc_head_base", "hc_head_scale")
    }
    weights |= {f"layers.0.{name}": each for name, each in head.items()}
    weights["embed.weight"] = model.model.embed_tokens.weight
    own, found = type(model.model).from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True, experts_implementation="eager"
    )
    assert not found["missing_keys"] and not found["unexpected_keys"]

    def projected(norm, projection, x):
        return torch.func.functional_call(own.norm, {"weight": norm}, x) @ projection.T

    def run(ids, streams):
        start = projected(*of_token, own.embed_tokens(ids))[:, :, None] + projected(*of_streams, streams)
        with own.layers[0].register_forward_pre_hook(lambda *_: start):
            return streams_and_logits(own, model.lm_head, ids)

    return run


@pytest.mark.parametrize(("is_published", "ranks"), [(False, 1), (False, 2), (True, 1), (True, 2)])
@torch.no_grad()
def test_deepseek_v4s_mtp_heads_logits_match(tmp_path, is_published, ranks):
    dense = tiny_drafts.deepseek_v4(tmp_path / "dense", **V4_SIZES if is_published else {})
    path = as_deepseek_v4(dense, tmp_path / "published") if is_published else dense

    def draft(collective):
        stream, steps, accepted = Stream(path, Proposer.MTP, collective=collective).begin(**FEW), [], 0
        for _ in range(5):
            known = torch.tensor([stream.tokens])
            accepted += stream.decode().accepted
            steps.append((known, stream.draft_logits.copy()))
        # So the head has both caught up on accepted tokens, and overwritten rejected ones.
        assert 0 < accepted < len(steps) * DEPTH
        return steps

    steps, model = on_threads(ranks, draft)[-1], Reference(dense).model
    head, bias = v4_mtp_of(dense, model), torch.zeros(tiny_models.VOCABULARY)
    bias[list(FEW["logit_bias"])] = torch.tensor(list(FEW["logit_bias"].values())).float()
    for ids, draft_logits in steps:
        assert len(draft_logits) == DEPTH
        (streams, _), ids = streams_and_logits(model.model, model.lm_head, ids[:, :-1]), ids[:, 1:]
        for found in draft_logits:
            own, expected = head(ids, streams)
            assert_close(found[None], expected)
            streams = torch.cat([streams, own[:, -1:]], 1)
            ids = torch.cat([ids, (expected + bias).argmax(1)[None]], 1)


def as_transformers_names_it(tensors):
    for name in [name for name in tensors if name.startswith("mtp.")]:
        tensors[f"model.{name}".replace("hc_head_", "hc_head.hc_").replace("kv_norm", "norm")] = tensors.pop(
            name
        )


@pytest.mark.parametrize(
    ("change", "proposer", "warning"),
    [
        (as_transformers_names_it, Proposer.MTP, ""),
        (lambda tensors: tensors.pop("mtp.0.hnorm.weight"), Proposer.NGRAMS, ""),
        (
            lambda tensors: tensors.pop("mtp.0.h_proj.weight"),
            Proposer.NGRAMS,
            "`mtp.0.h_proj.weight` is missing",
        ),
        (
            lambda tensors: tensors.update({"mtp.0.attn.compressor.ape": torch.zeros(20, 12)}),
            Proposer.NGRAMS,
            "has compressed attention",
        ),
    ],
)
def test_ngrams_draft_unless_deepseek_v4s_head_can_be_read(tmp_path, change, proposer, warning):
    tiny_models.edit_tensors(tiny_drafts.deepseek_v4(tmp_path) / "model.safetensors", change)
    settings = control.Settings(
        model={"model_id": str(tmp_path)}, device="cpu", cores=1, draft_tokens=DEPTH, plan_only=True
    )
    found = findings.examine(settings, 0)
    assert not found.problems and found.deployment.speculation.proposer == proposer
    said = [each for each in found.deployment.warnings if "MTP head" in each]
    assert [warning in each for each in said] == ([True] if warning else [])


@pytest.mark.parametrize("ordered", [False, True])
@torch.no_grad()
def test_the_assistants_logits_match(tmp_path, ordered):
    path, draft = (
        families.make("gemma4", tmp_path / "model"),
        tiny_drafts.assistant(tmp_path / "own", ordered),
    )
    stream, model = Stream(path, Proposer.ASSISTANT, draft).begin(), Reference(path).model
    assistant = transformers.AutoModelForCausalLM.from_pretrained(draft)
    for _ in range(3):
        ids = torch.tensor([stream.tokens])
        assert stream.decode().proposed == DEPTH
        seen = model.model(ids[:, :-1], use_cache=False, return_shared_kv_states=True)
        state, token, shared = seen.last_hidden_state[:, -1:], ids[:, -1:], dict(seen.shared_kv_states)
        window = model.config.sliding_window
        shared["sliding_attention"] = tuple(each[:, :, -window:] for each in shared["sliding_attention"])
        for found in stream.draft_logits:
            both = torch.cat([model.model.embed_tokens(token), state], -1)
            own = assistant(
                inputs_embeds=both, position_ids=torch.tensor([[ids.shape[1] - 1]]), shared_kv_states=shared
            )
            scored = found.isfinite()
            assert scored.sum() == (100 if ordered else len(found))
            torch.testing.assert_close(found[scored], own.logits[0, 0, scored], atol=2e-4, rtol=0)
            state, token = own.last_hidden_state, own.logits.argmax(-1)


@pytest.mark.parametrize("name", ["mistral", "qwen3_5", "nemotron_h", "lfm2"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_p": 0.9, "seed": 3}])
def test_a_draft_with_the_models_own_weights_is_always_right(tmp_path, name, sampling):
    path = families.make(name, tmp_path)
    stream = Stream(path, Proposer.DRAFT_MODEL, path).begin(**sampling)
    # A plain step leaves the draft something to catch up on.
    assert [stream.decode(depth).accepted for depth in (3, 2, 0, 0, 3)] == [3, 2, 0, 0, 3]


@pytest.mark.parametrize(
    ("name", "proposer", "kernels"),
    [
        ("qwen3_5", Proposer.SELF, "native"),
        ("qwen3_5", Proposer.MTP, "reference"),
        ("nemotron_h", Proposer.SELF, "reference"),
        ("gemma4", Proposer.SELF, "native"),
        ("deepseek_v4", Proposer.MTP, "native"),
        ("deepseek_v4", Proposer.MTP, "reference"),
        ("qwen3_5", Proposer.MTP, "triton"),
        pytest.param("deepseek_v4", Proposer.MTP, "triton", marks=pytest.mark.slow),
        pytest.param("nemotron_h", Proposer.SELF, "triton", marks=pytest.mark.slow),
        pytest.param("gemma4", Proposer.ASSISTANT, "triton", marks=pytest.mark.slow),
        pytest.param("mistral", Proposer.DRAFT_MODEL, "triton", marks=pytest.mark.slow),
    ],
)
def test_every_back_end_samples_what_it_would_without_drafts(tmp_path, name, proposer, kernels):
    path = (tiny_drafts.with_mtp if proposer == Proposer.MTP else families.make)(name, tmp_path / "model")
    draft = tiny_drafts.assistant(tmp_path / "own") if proposer == Proposer.ASSISTANT else None
    stream = Stream(path, proposer, path if proposer == Proposer.DRAFT_MODEL else draft, kernels)
    sampling = {"temperature": 3, "seed": 2, **FEW}
    stream.begin(**sampling)
    assert sum(stream.decode().accepted for _ in range(2 if kernels == "triton" else 6))
    with_drafts = stream.tokens
    stream.begin(**sampling)
    while len(stream.tokens) < len(with_drafts):
        stream.decode(0)
    assert stream.tokens == with_drafts


@pytest.mark.parametrize(
    ("name", "proposer"), [("deepseek_v4", Proposer.MTP), ("gemma4", Proposer.ASSISTANT)]
)
def test_a_sequence_holds_the_blocks_of_its_drafts_window(tmp_path, name, proposer):
    path = (tiny_drafts.with_mtp if proposer == Proposer.MTP else families.make)(name, tmp_path / "model")
    draft = tiny_drafts.assistant(tmp_path / "own") if proposer == Proposer.ASSISTANT else None
    stream = Stream(path, proposer, draft).begin(logit_bias={70: 100})
    runner, lags = stream._engine._speculator.proposer.runner, []
    run = runner.run
    runner.run = lambda spans: lags.append(len(stream.tokens) - 1 - spans[0].start) or run(spans)
    assert [stream.decode().accepted for _ in range(2)] == [DEPTH, DEPTH]

    assembly = stream.assembly
    sizes = CacheSizes(assembly.graph, torch.float32, Capacity(16, 2, 64), BACKENDS["native"], assembly.draft)
    (windowed,) = (group for group in assembly.draft.graph.groups if group.window)
    assert sizes.held_window(windowed) == windowed.window + max(lags)


@pytest.mark.parametrize(
    ("budget", "disk_rate", "is_chosen"), [(6e9, 2e9, True), (3e9, 2e9, False), (6e9, 40e9, False)]
)
def test_the_plan_makes_a_model_its_own_draft_if_the_copy_fits_and_pays(
    tmp_path, monkeypatch, budget, disk_rate, is_chosen
):
    sizes = {"hidden_size": 4096, "ffn_dim": 16384, "num_hidden_layers": 32, "num_attention_heads": 32}
    model = full_size.hollow(transformers.OPTConfig(**sizes), tiny_models.llama(tmp_path))
    monkeypatch.setattr(speeds, "measure", lambda *_: speeds.Rates(disk_rate, 40e9))
    settings = control.Settings(
        model={"model_id": str(model)},
        device="cpu",
        cores=1,
        max_cpu_memory=int(budget),
        max_total_tokens=512,
        offload=True,
        may_draft_itself=True,
        plan_only=True,
    )
    found = findings.examine(settings, 0)
    assert not found.problems
    assert (found.deployment.speculation.proposer == Proposer.SELF) == is_chosen
