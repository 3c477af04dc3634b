"""An offloaded model against the same model resident. Under `make gpu-check`, the tiers beside a GPU too."""

import errno
import os
import queue
import shutil
from itertools import cycle
from unittest.mock import Mock

import pytest
import torch
from in_process import PROMPT, assert_close, logits_of

import families
import gguf_files
import metaseq
import quantized_models as formats
import tiny_models
from harness import DEVICE, PATIENCE
from shardline.backends.native import library
from shardline.backends.native.store import packed_shape, unpack_dense
from shardline.backends.reference.backend import ReferenceBackend
from shardline.offload import cpu_experts, pieces, store
from shardline.offload.loading import load_offloaded
from shardline.offload.pager import DeviceBuffer, Pager, StagingBuffer
from shardline.offload.piece import Piece
from shardline.offload.pieces import DISK, EMBEDDING, RAM, groups_of
from shardline.problems import Problem
from shardline.proto.control_pb2 import Deployment
from tiny_models import edit_tensors

CPU = torch.device("cpu")
CPU_EXPERTS = [("dense", 1), ("dense", 2), ("gptq", 1), ("mxfp4", 1), ("mxfp4", 2)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    """So that tiny matrices are cut too."""
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1000)
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def offloading(dtype, tiers=(DISK,), device=CPU, folder="", quantize="", cached=0):
    """Groups take turns among the tiers, where `None` is resident."""

    def load(loader, graph, weights, backend):
        ranks = backend.collective.plan.ranks
        turns = zip(groups_of(graph), cycle(tiers))
        if tiers == (pieces.CPU,):
            turns = ((group, tier) for group, tier in turns if pieces.is_experts(group))
        deployment = Deployment(
            dtype=str(dtype).removeprefix("torch."),
            shards=ranks,
            model_options={"quantize": quantize},
            offload_dir=str(folder),
            expert_cache_bytes=cached,
            offloaded={group: DISK if group == EMBEDDING else tier for group, tier in turns if tier},
        )
        offloaded = load_offloaded(deployment, loader, graph, weights, backend, device, lambda count: None)
        return graph.map_nodes(offloaded.rewrite)

    return load


def assert_same_bits(model, dtype=torch.bfloat16, tiers=(DISK,), folder="", **options):
    load = offloading(dtype, tiers, folder=folder, quantize=options.get("quantize", ""))
    assert torch.equal(
        logits_of(model, dtype=dtype, load=load, **options), logits_of(model, dtype=dtype, **options)
    )


@pytest.mark.parametrize("name", [*families.OURS, "starcoder2", "olmoe", "bamba"])
def test_every_family_keeps_its_bits(tmp_path, name):
    assert_same_bits(families.make(name, tmp_path / "model"))


@pytest.mark.parametrize(("kind", "ranks"), [("Q5_1", 1), ("Q8_0", 3)])
def test_a_gguf_file_keeps_its_bits(tmp_path, kind, ranks):
    file = gguf_files.write(gguf_files.llama(tmp_path / "model"), tmp_path / "gguf/tiny.gguf", kind)
    assert_same_bits(file, ranks=ranks)


@pytest.mark.parametrize(
    ("name", "quantize"),
    [("deepseek_v3", "int4"), ("opt", "int4"), ("falcon-new", "int8"), ("qwen3_moe", "")],
)
def test_on_three_shards_with_some_layers_resident(tmp_path, name, quantize):
    assert_same_bits(families.make(name, tmp_path / "model"), tiers=(DISK, None), ranks=3, quantize=quantize)


def test_every_format_at_once(tmp_path):
    writers = [formats.gptq(4, 16, scattered=True), formats.awq(8), None, formats.fp8("weight_scale")]
    writers += [formats.packed(8, 16), formats.bitsandbytes("nf4")]
    dense = tiny_models.llama(tmp_path / "dense", hidden_size=72, intermediate_size=168, head_dim=12)
    assert_same_bits(formats.quantize(dense, tmp_path / "model", *writers), ranks=2)


def test_gpt2_and_metaseq_parts(tmp_path):
    assert_same_bits(tiny_models.gpt2(tmp_path / "gpt2"), torch.float32)
    assert_same_bits(metaseq.split(metaseq.opt(tmp_path / "whole"), tmp_path / "parts", 2), ranks=3)


@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_the_tiers_beside_a_gpu(tmp_path, kernels):
    """On a CPU too, pieces then pass through a second set of buffers."""
    device = torch.device(DEVICE)
    dense = families.make("deepseek_v3", tmp_path / "dense", n_routed_experts=8)
    model = formats.quantize(dense, tmp_path / "model", formats.gptq(4, 16, scattered=True), None)

    def backend(dtype, collective):
        if kernels == "triton":
            return pytest.importorskip("on_triton").for_a_thread(dtype, collective)
        return ReferenceBackend(device, dtype, collective)

    load, tokens = offloading(torch.float32, (RAM, DISK, None), device), PROMPT[:7]
    assert_close(logits_of(model, tokens, kernels=backend, chunks=(6,), load=load), logits_of(dense, tokens))


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [("gptq", 2), *(pytest.param(kind, ranks, marks=pytest.mark.slow) for kind, ranks in CPU_EXPERTS)],
)
def test_experts_on_the_cpu_match_and_no_decode_step_moves_their_weights(tmp_path, monkeypatch, kind, ranks):
    # On one rank, each expert's gate and up are then two pieces.
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1000 if ranks == 1 else 1 << 20)
    model = dense = families.make(
        "deepseek_v3", tmp_path / "dense", n_routed_experts=8, moe_intermediate_size=48
    )
    if kind == "gptq":
        model = formats.quantize(dense, tmp_path / "model", formats.gptq(4, 16))
    elif kind == "mxfp4":
        dense = families.make("gpt_oss", tmp_path / "oss", hidden_size=64, intermediate_size=64)
        model = formats.gpt_oss_mxfp4(dense, tmp_path / "model")
    moved, fill = [], DeviceBuffer.fill
    monkeypatch.setattr(DeviceBuffer, "fill", lambda *given: moved.append(given[1]) or fill(*given))
    tokens, load = PROMPT[:8], offloading(torch.float32, (pieces.CPU,), torch.device(DEVICE))
    expected = tiny_models.Reference(dense).distributions(tokens)
    options = {"kernels": pytest.importorskip("on_triton").for_a_thread, "ranks": ranks, "load": load}
    assert_close(logits_of(model, tokens, chunks=(6, 1), **options), expected)
    assert not moved
    monkeypatch.setattr(cpu_experts, "STREAMED_FROM_ROWS", 1)
    assert_close(logits_of(model, tokens, chunks=(7,), **options), expected)
    assert moved


@pytest.mark.parametrize("isa", [isa for isa in ("portable", "avx2", "avx512") if library.supports(isa)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(64, 32), (70, 13)])
def test_a_dense_matrix_in_the_cpus_layout_unpacks_to_itself(isa, dtype, shape):
    machine, weights = library.Machine(isa, 1), torch.randn(shape).to(dtype)
    packed = torch.zeros(packed_shape(*shape), dtype=dtype)
    machine.run_once("pack", [packed, weights], [0, 0], rows=len(weights))
    assert torch.equal(unpack_dense(packed, *shape, machine.panel_outputs), weights)


@pytest.mark.parametrize(("name", "ranks", "quantize"), [("gpt_oss", 2, ""), ("deepseek_v2-lite", 3, "int4")])
def test_cached_experts_keep_their_bits(tmp_path, monkeypatch, name, ranks, quantize):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1 << 20)
    model, options = families.make(name, tmp_path / "model"), {"ranks": ranks, "quantize": quantize}
    load = offloading(torch.float32, quantize=quantize, cached=1 << 24)
    assert torch.equal(logits_of(model, load=load, **options), logits_of(model, **options))


def test_cached_experts_are_read_once_and_the_least_recent_make_room(tmp_path, monkeypatch):
    model, mapped = families.make("qwen3_moe", tmp_path / "model"), store.mapped
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1 << 20)
    expected = logits_of(model, chunks=[1] * 60)

    def reads(cached):
        offsets = []
        monkeypatch.setattr(store, "mapped", lambda *given: offsets.append(given[1]) or mapped(*given))
        load = offloading(torch.float32, (None, None, None, DISK, None), cached=cached)
        assert torch.equal(logits_of(model, chunks=[1] * 60, load=load), expected)
        return offsets

    none, some, every = reads(0), reads(200_000), reads(1 << 24)
    assert len(none) > len(some) > len(every) == len(set(none))


def test_memory_that_cannot_be_pinned_is_used_as_it_is(monkeypatch, warnings):
    answers = iter([True, False])
    monkeypatch.setattr(store, "_pin", lambda memory, gpu: next(answers))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    unpinned = []
    monkeypatch.setattr(store, "_unpin", lambda memory: unpinned.append(memory.nbytes()))
    pinner = store.Pinner(torch.device("cuda"))
    views = [pinner.memory(size)[1000:] for size in (5000, 6000, 7000)]
    assert ([len(view) for view in views], len(warnings), unpinned) == ([4000, 5000, 6000], 1, [])
    views.clear()
    assert unpinned == [5000]


def test_later_pieces_are_read_while_one_is_in_use():
    asked = queue.SimpleQueue()

    class Watched(StagingBuffer):
        def fill(self, piece, pages):
            asked.put(piece.offset)

    pager = Pager(
        Mock(),
        [Watched() for _ in range(pieces.STAGING_BUFFERS)],
        Mock(array_specs=lambda matrix: []),
        Mock(),
    )
    pager.expect(Piece(None, None, offset, 0) for offset in range(9))
    with pager.borrow():
        assert {asked.get(timeout=PATIENCE) for _ in range(pieces.STAGING_BUFFERS)} == set(
            range(pieces.STAGING_BUFFERS)
        )
    assert asked.get(timeout=PATIENCE) == pieces.STAGING_BUFFERS


def test_a_step_reads_only_the_experts_that_it_uses(tmp_path, monkeypatch):
    model, sizes = families.make("qwen3_moe", tmp_path / "model"), []
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1 << 20)
    mapped = store.mapped
    monkeypatch.setattr(store, "mapped", lambda *given: sizes.append(given[2]) or mapped(*given))
    # Two layers, the head, the experts and the embedding.
    logits_of(model, PROMPT[:1], load=offloading(torch.float32, (None, None, None, DISK, None)))
    # Two matrices for each of the 4 chosen among 25.
    assert len(sizes) == 8


def test_cached_files_are_reused_until_they_are_stale_or_damaged(tmp_path, warnings):
    model, folder = tiny_models.llama(tmp_path / "model"), tmp_path / "cache"

    def rewritten():
        before = {path.name: path.stat().st_mtime_ns for path in folder.rglob("*.packed")}
        assert_same_bits(model, folder=folder)
        return {
            path.name for path in folder.rglob("*.packed") if before.get(path.name) != path.stat().st_mtime_ns
        }

    everything = {"layer-0.packed", "layer-1.packed", "head.packed", "embedding.packed"}
    assert (rewritten(), rewritten()) == (everything, set())
    (flipped,), (cut,) = folder.rglob("layer-0.packed"), folder.rglob("head.packed")
    flipped.write_bytes(b"\x55" + flipped.read_bytes()[1:])
    os.truncate(cut, 1000)
    assert rewritten() == {flipped.name, cut.name}
    assert warnings == [f"`{flipped}` is damaged, and is written again"]
    edit_tensors(model / "model.safetensors", lambda all: all["lm_head.weight"].neg_())
    assert rewritten() == everything
    assert len(list(folder.rglob("*.packed"))) == 4


def then(change, load):
    """Loads, and makes a change before the first step."""
    return lambda *arguments: (load(*arguments), change())[0]


@pytest.mark.parametrize("kind", ["tied", "act-order", "int8"])
def test_no_step_reads_the_checkpoint(tmp_path, kind):
    options = {"quantize": "int8"} if kind == "int8" else {}
    model = tiny_models.gpt2(tmp_path / "model") if kind == "tied" else tiny_models.llama(tmp_path / "model")
    if kind == "act-order":
        model = formats.quantize(model, tmp_path / "gptq", formats.gptq(4, 16, scattered=True))
    expected = logits_of(model, **options)
    load = then(lambda: shutil.rmtree(model), offloading(torch.float32, **options))
    assert torch.equal(logits_of(model, load=load, **options), expected)


def test_a_cached_file_may_be_removed_while_it_is_in_use_but_not_written_to(tmp_path):
    model, folder = tiny_models.llama(tmp_path / "model"), tmp_path / "cache"
    load = offloading(torch.float32, folder=folder)
    assert torch.equal(logits_of(model, load=then(lambda: shutil.rmtree(folder), load)), logits_of(model))

    def overwrite():
        (path,) = folder.rglob("layer-1.packed")
        before = path.stat()
        # A file system's clock may tick only every few milliseconds.
        while path.stat().st_ctime_ns == before.st_ctime_ns:
            with path.open("r+b") as file:
                file.write(bytes(100))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    with pytest.raises(store.DamagedFile, match=r"layer-1\.packed`, a file of offloaded weights, changed"):
        logits_of(model, load=then(overwrite, load))


def test_a_disk_that_fills_up_is_named_and_keeps_no_draft(tmp_path, monkeypatch):
    def fail(file, stamp, pieces):
        file.close()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(store, "_write", fail)
    with pytest.raises(Problem, match="where offloaded weights go, is full"):
        assert_same_bits(tiny_models.llama(tmp_path / "model"), folder=tmp_path / "cache")
    assert [path.name for path in (tmp_path / "cache").rglob("*") if path.is_file()] == ["lock"]


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_weight_that_is_not_finite_is_refused_while_loading(tmp_path, name):
    model = tiny_models.llama(tmp_path / "model")
    edit_tensors(model / "model.safetensors", lambda all: all[name][-1].fill_(torch.nan))
    with pytest.raises(Problem, match=name):
        logits_of(model, [0], load=offloading(torch.float32))
