"""`shardline quantize` in this process. `integration-tests/test_quantize.py` has the command itself."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from in_process import loader_of, logits_of
from loguru import logger
from safetensors.torch import load_file

import families
import metaseq
import tiny_models
from harness import DEVICE
from shardline.backends.calibration import Matmuls
from shardline.models.decoder import Decoder
from shardline.problems import Problem, Problems
from shardline.proto.control_pb2 import QuantizeJob
from shardline.quantize import gptq, job
from shardline.quantize.folder import STATE_FILE, WORK_FOLDER
from shardline.quantize.grid import Scheme
from shardline.quantize.rtn import Uncalibrated
from shardline.quantize.spill import Spill, held
from shardline.weights.handles import Dequantized
from shardline.weights.sharding import ShardPlan
from tiny_models import edit_json, edit_tensors

TEXT = Path(__file__).parents[2] / "LICENSE"
CPU = torch.device("cpu")


class Quiet:
    def begin(self, phase):
        pass

    begin_trial = begin

    def count(self, label, total):
        return lambda done: None

    transfer = count


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """With tiny models, waking threads and collecting transformers' objects would take most of the time."""
    monkeypatch.setattr(job.host, "cores", lambda: 1)
    monkeypatch.setattr(job.gc, "collect", lambda: 0)


def quantize(model, out, **options):
    usual = {
        "method": "gptq",
        "bits": 4,
        "calibration": str(TEXT),
        "samples": 6,
        "seq_len": 30,
        "device": DEVICE,
    }
    threads = torch.get_num_threads()
    try:
        job.Job(
            QuantizeJob(model={"model_id": str(model)}, out=str(out), **usual | options), Quiet(), 0
        ).run()
    finally:
        torch.set_num_threads(threads)
        logger.enable("shardline")
    return json.loads((out / STATE_FILE).read_text())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tensors_of(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def correlated(tokens, width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=generator) * torch.rand(width, generator=generator) * 3
    return (torch.randn(tokens, width, generator=generator) * torch.rand(width, generator=generator)) @ mixing


def quantizer(x, folder, scheme=Scheme(4, 32, False), act_order=False, damping=0.01, limit=1 << 60):  # noqa: B008
    chunks = [held(part) for part in x.split(100)]
    return gptq.Gptq(scheme, chunks, act_order, damping, Matmuls(CPU, 2), Spill(folder, limit, CPU))


@pytest.mark.parametrize("act_order", [False, True])
def test_gptq_gives_the_codes_of_the_papers_algorithm(tmp_path, act_order):
    x, weights = correlated(700, 300), torch.randn(40, 300, generator=torch.Generator().manual_seed(1))
    ours = quantizer(x, tmp_path, act_order=act_order)
    rounded = ours.quantize(weights.clone())

    seen = (x / x.square().mean().sqrt()).bfloat16().double()
    order = x.square().sum(0).argsort(descending=True)
    hessian = (seen.T @ seen / len(x) + 0.01 * torch.eye(300))[order][:, order]
    inverse, left = torch.linalg.cholesky(hessian.inverse(), upper=True), weights.double()[:, order]
    expected = torch.empty_like(rounded.codes)
    for at, column in enumerate(order.tolist()):
        scale, zero = rounded.scales[:, ours.groups[column]], rounded.zeros[:, ours.groups[column]]
        expected[:, column] = code = (left[:, at] / scale + zero).round().clamp(0, 15)
        left[:, at:] -= torch.outer((left[:, at] - (code - zero) * scale) / inverse[at, at], inverse[at, at:])
    # A tie that falls the other way changes the rest of its row.
    assert (rounded.codes == expected).all(1).sum() >= 36
    assert torch.equal(ours.groups[order if act_order else slice(None)], torch.arange(300) // 32)
    assert torch.equal(
        quantizer(x, tmp_path, act_order=act_order, limit=0).quantize(weights).codes, rounded.codes
    )


def test_ill_conditioned_inputs_raise_the_damping_and_then_fall_back(tmp_path):
    repetitive = correlated(3, 64).repeat(20, 1)
    repetitive[:, 5] = 0
    ours = quantizer(repetitive * 1e12, tmp_path, damping=0)
    assert ours.facts == {"method": "gptq", "damping": 0.001, "dead_inputs": 1}
    assert ours.quantize(torch.randn(8, 64)).weights(ours.groups).isfinite().all()
    for x, reason in (
        (repetitive / 0, "not finite"),
        (repetitive * 0, "all zero"),
        (repetitive[:1], "too few"),
    ):
        with pytest.raises(Uncalibrated, match=reason):
            quantizer(x, tmp_path)


def uneven(tensors):
    """Busy and quiet channels, which give AWQ something to scale."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in sorted(tensors.items()):
        if (
            name.endswith("weight")
            and "embed" not in name
            and not name.endswith(("wte.weight", "gate.weight"))
        ):
            factors = torch.randn(len(tensor), generator=generator).mul_(0.7).exp_() * 0.6
            tensor.mul_(factors.view(-1, *[1] * (tensor.dim() - 1)))


DISTINCT = """mistral qwen2 qwen3 mixtral qwen3_moe gemma3 phi3-partial opt opt-projected opt-bare falcon-new
falcon-multi-query falcon-alibi deepseek_v2 deepseek_v2-lite deepseek_v3-halves gpt2 qwen3_5_moe gemma4
gemma4-experts gpt_oss glm4_moe"""
LATEST = [pytest.param(name, marks=pytest.mark.slow) for name in families.LATEST]


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize("name", [*DISTINCT.split(), *LATEST])
def test_what_is_written_computes_what_calibration_saw(tmp_path, monkeypatch, name, method):
    """That covers the packing, and every scale that AWQ folds into a neighbour."""
    model = (
        tiny_models.gpt2(tmp_path / "model") if name == "gpt2" else families.make(name, tmp_path / "model")
    )
    edit_tensors(model / "model.safetensors", uneven)
    prepare = Matmuls.prepare
    monkeypatch.setattr(Matmuls, "prepare", lambda self, weights, dtype=None: prepare(self, weights))
    seen, embed, pass_through = {}, job.embeddings, job.pass_through
    monkeypatch.setattr(
        job, "embeddings", lambda *given: embed(*given[:2], seen.setdefault("tokens", given[2]))
    )
    monkeypatch.setattr(job, "pass_through", lambda *given: seen.update(x=pass_through(*given)) or seen["x"])
    report = quantize(model, tmp_path / "out", method=method, group_size=16 if method == "gptq" else None)
    assert all(0 < layer["error"] < 0.3 for layer in report["layers"].values())

    monkeypatch.setattr(Decoder, "_deferred_mlp", None)
    monkeypatch.setattr(Decoder, "logits", lambda self, ops, hidden: ops.select_rows(hidden))
    tokens, expected = seen["tokens"][0].tolist(), seen["x"].parts[0]()[:30].cpu()
    written, dense = (
        (logits_of(each, tokens) - expected).norm(dim=1).median() for each in (tmp_path / "out", model)
    )
    assert written < dense / 30


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_models.llama(tmp_path_factory.mktemp("llama"), torch.bfloat16, num_hidden_layers=3)


@pytest.mark.parametrize(
    ("bits", "options", "most"),
    [
        (2, {"asymmetric": True}, 0.6),
        (3, {"act_order": True}, 0.3),
        (3, {"asymmetric": True, "method": "rtn"}, 0.3),
        (8, {"group_size": -1}, 0.01),
    ],
)
def test_each_width_of_code_reads_back(llama, tmp_path, bits, options, most):
    quantize(llama, tmp_path / "out", **{"bits": bits, "group_size": 32} | options)
    _, checkpoint = loader_of(tmp_path / "out", Problems()).build(ShardPlan(0, 1), Problems())
    name = "model.layers.1.mlp.down_proj"
    ((_, _, read),) = Dequantized(checkpoint.formats.open(name, 54, 67), range(54), range(67), False).pieces(
        torch.float32
    )
    original = tensors_of(llama)[f"{name}.weight"].float()
    assert (read - original).norm() / original.norm() < most * 1.5


def test_experts_that_saw_no_tokens_are_rounded_and_reported(tmp_path, warnings):
    model = families.make("qwen3_moe", tmp_path / "model")
    (text := tmp_path / "dull.txt").write_text("a" * 40)
    report = quantize(model, tmp_path / "out", calibration=str(text))
    experts = [facts for name, facts in report["layers"].items() if ".experts." in name]
    assert len(experts) == 3 * 25
    idle = [facts for facts in experts if facts["tokens"] == 0]
    assert idle and all((each["method"], each["fallback"]) == ("rtn", "it saw no tokens") for each in idle)
    assert all(each.float().isfinite().all() for each in tensors_of(tmp_path / "out").values())
    assert "`dull.txt` has only 40 tokens" in warnings[0]
    assert report["perplexity"]["text"] == "written by the model"
    assert any(
        f"in {len(idle)} of {len(report['layers'])} layers, where it saw no tokens" in each
        for each in warnings
    )


def test_metaseq_parts_and_stacked_experts_become_standard_checkpoints(tmp_path):
    whole = metaseq.opt(tmp_path / "whole")
    quantize(whole, tmp_path / "one")
    quantize(metaseq.split(whole, tmp_path / "parts", 2), tmp_path / "other")
    assert torch.equal(logits_of(tmp_path / "one"), logits_of(tmp_path / "other"))
    assert json.loads((tmp_path / "other" / "config.json").read_text())["architectures"] == ["OPTForCausalLM"]

    def stack(tensors):
        at = "model.layers.1.mlp.experts"
        gates, ups, downs = (
            torch.stack([tensors.pop(f"{at}.{expert}.{role}_proj.weight") for expert in range(25)])
            for role in ("gate", "up", "down")
        )
        tensors |= {f"{at}.gate_up_proj": torch.cat([gates, ups], dim=1), f"{at}.down_proj": downs}

    model = families.make("qwen3_moe", tmp_path / "moe")
    quantize(model, tmp_path / "apart", method="rtn")
    edit_tensors(model / "model.safetensors", stack)
    quantize(model, tmp_path / "stacked", method="rtn")
    torch.testing.assert_close(
        tensors_of(tmp_path / "stacked"), tensors_of(tmp_path / "apart"), atol=0, rtol=0
    )


class Interrupted(BaseException):
    pass


def interrupt(monkeypatch, saves):
    """Ends the run just before it saves its state for the so-manyth time."""
    left, save = iter(range(saves)), job.Folder.save

    def save_or_stop(self, **changes):
        if next(left, None) is None:
            raise Interrupted
        save(self, **changes)

    monkeypatch.setattr(job.Folder, "save", save_or_stop)


@pytest.mark.parametrize("method", ["gptq", "awq", "rtn"])
def test_a_run_that_is_stopped_anywhere_ends_with_the_same_bytes(llama, tmp_path, monkeypatch, method):
    options = {"method": method, "calibration": None, "samples": 3, "seq_len": 12}
    quantize(llama, tmp_path / "whole", **options)
    for saves in (0, 1, 1, 2, 1):
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            interrupt(patch, saves)
            quantize(llama, tmp_path / "out", **options)
    assert json.loads((tmp_path / "out" / STATE_FILE).read_text())["blocks_done"] == 3
    quantize(llama, tmp_path / "out", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert not (tmp_path / "out" / WORK_FOLDER).exists()


def test_a_multimodal_model_with_shared_caches_resumes_and_keeps_its_other_parts(tmp_path, monkeypatch):
    model, out = families.make_multimodal("gemma4", tmp_path / "model"), tmp_path / "out"
    quantize(model, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt(patch, 5)
        quantize(model, out)
    assert json.loads((out / STATE_FILE).read_text())["blocks_done"] == 3
    quantize(model, out)
    assert contents(out) == contents(tmp_path / "whole")
    written = tensors_of(out)
    spared = json.loads((out / "config.json").read_text())["quantization_config"]["dynamic"]
    modules = {
        name.rpartition(".")[0]: name.endswith("qweight")
        for name in written
        if re.search(r"q_proj.*weight", name)
    }
    assert set(modules.values()) == {True, False}
    assert all(
        any(re.match(each[2:], module) for each in spared) != packed for module, packed in modules.items()
    )
    assert all(
        torch.equal(written[name], each) for name, each in tensors_of(model).items() if "vision" in name
    )


def test_spilling_everything_changes_no_byte(tmp_path, monkeypatch):
    model = families.make("deepseek_v3", tmp_path / "model")
    quantize(model, tmp_path / "roomy", seq_len=200)
    monkeypatch.setattr(Spill, "_fits_in_memory", lambda self: False)
    quantize(model, tmp_path / "tight", seq_len=200)
    assert contents(tmp_path / "tight") == contents(tmp_path / "roomy")


def test_resuming_needs_the_same_inputs_and_sound_files(llama, tmp_path, monkeypatch, warnings):
    model, out = shutil.copytree(llama, tmp_path / "model"), tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt(patch, 4)
        quantize(model, out)
    before = contents(out)
    (other := tmp_path / "other.txt").write_text("".join(random.Random(0).choices("abc ", k=999)))
    edit_tensors(model / "model.safetensors", lambda all: all["lm_head.weight"].neg_())
    for changed, source, options in (
        ("bits was 4, and is now 8", llama, {"bits": 8}),
        ("calibration text", llama, {"calibration": str(other)}),
        ("source weights", model, {}),
    ):
        with pytest.raises(Problem, match=f"was started with other inputs: its {changed}"):
            quantize(source, out, **options)
    assert contents(out) == before

    (out / "model-00001-of-00004.safetensors").write_bytes(b"damaged")
    quantize(llama, out)
    quantize(llama, tmp_path / "whole")
    assert contents(out) == contents(tmp_path / "whole")
    assert "is missing or damaged, so the work starts over" in warnings[0]
    edit_json(out / STATE_FILE, format_version=2)
    with pytest.raises(Problem, match="format version 2"):
        quantize(llama, out)


def test_a_run_that_began_with_the_stored_tokenizer_goes_on_with_its_ids(llama, tmp_path, monkeypatch):
    """Version 0.1 passed over the tokens that only `tokenizer_config.json` adds."""
    model, out = shutil.copytree(llama, tmp_path / "model"), tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt(patch, 3)
        quantize(model, out)
    whole = quantize(model, tmp_path / "whole")
    edit_json(
        model / "tokenizer_config.json", added_tokens_decoder={"258": {"content": " the", "special": False}}
    )
    assert quantize(model, tmp_path / "afresh")["inputs"] != whole["inputs"]
    assert quantize(model, out)["inputs"] == whole["inputs"]
    ours, expected = tensors_of(out), tensors_of(tmp_path / "whole")
    assert all(torch.equal(ours[name], expected[name]) for name in expected)


def test_what_cannot_be_done_is_refused_before_anything_is_written(llama, tmp_path, monkeypatch):
    before, out = contents(llama), tmp_path / "out"
    with pytest.raises(Problem, match="holds files that `shardline quantize` did not write"):
        quantize(llama, llama)
    with pytest.raises(Problem, match="32 does not divide the width 54: these sizes work: -1"):
        quantize(llama, out, method="awq", group_size=32)
    with pytest.raises(Problem, match="`olmo2` is not one of Shardline's own families"):
        quantize(families.make("olmo2", tmp_path / "hosted"), out)
    with monkeypatch.context() as patch, pytest.raises(Problem, match="the disk is too full"):
        usage = shutil.disk_usage(tmp_path)
        patch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
        quantize(llama, out)
    assert contents(llama) == before and not out.exists()
    quantize(llama, out, method="rtn")
    with pytest.raises(Problem, match="already quantized, with gptq"):
        quantize(out, tmp_path / "twice")


def test_a_resumed_run_needs_no_room_for_the_source_or_for_leftovers(llama, tmp_path, monkeypatch):
    out, examine, usage = tmp_path / "out", job.examine, shutil.disk_usage(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt(patch, 3)
        quantize(llama, out)
    (leftover := out / WORK_FOLDER / "scratch" / "spilled").parent.mkdir()
    leftover.touch()

    def with_no_room_for_the_source(settings, resting):
        findings = examine(settings, resting)
        if settings.model.model_id == str(llama):
            findings.problems.add(kind="disk", message="the disk is too full")
        return findings

    monkeypatch.setattr(job, "examine", with_no_room_for_the_source)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: usage._replace(free=0) if leftover.exists() else usage
    )
    assert quantize(llama, out)["complete"]
    with pytest.raises(job.Refused):
        quantize(llama, tmp_path / "fresh")


def test_a_source_that_is_offloaded_to_write_its_text_gives_the_same_bytes(llama, tmp_path, monkeypatch):
    options, examine = {"calibration": None, "samples": 3, "seq_len": 12, "device": "cpu"}, job.examine
    quantize(llama, tmp_path / "resident", **options)

    def offloading(settings, resting):
        findings = examine(settings, resting)
        findings.deployment.offloaded.update(dict.fromkeys(["layer 0", "layer 2", "head"], "disk"))
        return findings

    monkeypatch.setattr(job, "examine", offloading)
    quantize(llama, tmp_path / "offloaded", **options)
    assert contents(tmp_path / "offloaded") == contents(tmp_path / "resident")


def test_a_pickle_gives_what_safetensors_do(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tensors_of(llama), model / "pytorch_model.bin")
    assert quantize(model, tmp_path / "one")["layers"] == quantize(llama, tmp_path / "other")["layers"]
    assert contents(tmp_path / "one").keys() == contents(tmp_path / "other").keys()


def test_templates_code_and_the_chosen_tokenizer_are_carried_and_nothing_else(llama, tmp_path):
    model, elsewhere = shutil.copytree(llama, tmp_path / "model"), tmp_path / "elsewhere"
    carried = {"additional_chat_templates/tool_use.jinja", "code/layers.py"}
    for path in [model / name for name in (*carried, "runs/events", ".git/hook.py")] + [
        elsewhere / "hf_token.txt"
    ]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{{ 1 }}")
    edit_json(model / "config.json", auto_map={"AutoModel": "code.layers.Model"})
    quantize(model, tmp_path / "own", method="rtn")
    assert {name for name in contents(tmp_path / "own") if "/" in name} == carried

    (chosen := elsewhere / "mine.json").write_bytes((llama / "tokenizer.json").read_bytes() + b" ")
    quantize(model, tmp_path / "other", method="rtn", tokenizer=str(chosen))
    found = contents(tmp_path / "other")
    assert found["tokenizer.json"] == chosen.read_bytes()
    assert not found.keys() & {"hf_token.txt", "mine.json", "tokenizer_config.json"}


def test_the_report_names_layers_that_were_ill_conditioned(llama, tmp_path, monkeypatch, warnings):
    factor = gptq.Gptq._factor
    monkeypatch.setattr(
        gptq.Gptq,
        "_factor",
        lambda self, columns, tokens, damping: (
            factor(self, columns, tokens, damping) if damping > 0.05 and len(self._order) != 67 else None
        ),
    )
    layers = quantize(llama, tmp_path / "out")["layers"]
    assert layers["model.layers.0.mlp.up_proj"]["damping"] == pytest.approx(0.1)
    assert layers["model.layers.0.mlp.down_proj"]["method"] == "rtn"
    assert warnings[-2:] == [
        "Fallback to round-to-nearest in 3 of 21 layers, where its inputs are ill-conditioned at any damping",
        "18 of 21 layers were ill-conditioned, and their damping was raised",
    ]
