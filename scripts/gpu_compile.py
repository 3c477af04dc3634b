"""Compiles every Triton kernel for NVIDIA's cards, with no GPU, and checks what comes out.

The back end itself runs steps of small models with the head sizes of real ones, on a queue that compiles
where it would launch. So these are the kernels and settings that a server would ask for.
"""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import starmap
from pathlib import Path
from pkgutil import iter_modules
from types import SimpleNamespace
from typing import Any

os.environ["TRITON_INTERPRET"] = "0"
ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "testing")]

import machine_code
import torch
import triton
from triton.backends.compiler import GPUTarget

from ggml_blocks import TYPE_NAMES, matrix_of, random_tensor
from in_memory import Drawn, Weights, attention, indexed_attention, latent_attention, recurrence, run_steps
from shardline.backends.triton import kernels
from shardline.backends.triton.backend import TritonBackend
from shardline.backends.triton.candidates import SAFE, TILED_OPS
from shardline.backends.triton.card import SHARED_BYTES, Card
from shardline.backends.triton.inputs import recall_tokens
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.sampler import DeviceSampler
from shardline.distributed.collectives import Alone
from shardline.graph.attributes import (
    AdapterSite,
    Alibi,
    Clamped,
    Experts,
    Rotary,
    RotaryLimit,
    Routing,
    Scores,
    Scoring,
    Temperature,
)
from shardline.graph.cache import INT4 as INT4_CACHE
from shardline.graph.cache import RECURRENT, EntryCache, LayerCache, LayerState
from shardline.graph.inputs import StepInput
from shardline.graph.sampling import SampleRow, SamplingParams
from shardline.proto.shard_pb2 import Sampling
from shardline.weights.handles import Buffer, Matrix
from shardline.weights.quantized import CodeType, Coding
from shardline.weights.sharding import ShardPlan

MULTIPLYING = ("matmul", "matmul_by_head", "attend", "recur_in_chunks")
# In an iteration of a matmul's loop, bank conflicts may cost a warp this many passes through shared memory,
# or as many as it needs anyway. Words of 8-bit codes meet a two-way conflict.
MAX_CONFLICTS = 64
INT4, FP8 = Coding(4, None), Coding(8, 0, CodeType.FP8)
NF4 = Coding(4, 0, CodeType.TABLE, tuple(range(16)))


@dataclass(frozen=True)
class Compiled:
    name: str
    settings: str
    shared_bytes: int
    registers: int
    # Registers that spill go to the stack.
    stack_bytes: int
    tensor_cores: str
    in_float32: bool
    races: int
    early_accesses: int
    # This is of the loop that has the most bank conflicts.
    wavefronts: machine_code.Wavefronts
    # So many tiles of keys or weights can be on their way at once.
    buffers: int
    is_safe_tile: bool

    def faults(self, capability: int) -> Iterator[str]:
        if self.shared_bytes > SHARED_BYTES[capability]:
            yield "needs too much shared memory"
        if self.races:
            yield f"{self.races} instructions overwrite the operand of a wgmma in flight"
        if self.early_accesses:
            yield "touches memory before it waits for the last kernel"
        # float32 is for checking answers, and a safe tile is the last resort: neither needs to be fast.
        if self.in_float32 or self.is_safe_tile:
            return
        if self.stack_bytes:
            yield "spills registers"
        if self.name in MULTIPLYING and not self.tensor_cores:
            yield "uses no tensor cores"
        made, ideal = self.wavefronts
        if self.name == "matmul" and made - ideal > max(ideal, MAX_CONFLICTS):
            yield "has bank conflicts"
        if (
            self.name == "attend"
            and "ROWS=16 " in self.settings
            and not re.search("LATENT|KEY_BITS", self.settings)
            and self.buffers < 2
        ):
            yield "loads keys only after it has computed"


class CompilingQueue(Queue):
    def __init__(self, capability: int) -> None:
        super().__init__(Card(capability, 132, SHARED_BYTES[capability]), torch.device("cpu"))
        # Each kernel comes with whether it is in a safe tile.
        self.compiled: dict[str, tuple[Any, bool]] = {}
        # Triton keeps a cache for each device, so each capability passes for a device of its own.
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
        )
        triton.runtime.driver.set_active(driver)

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: object, **settings: object) -> None:
        def compile_for(*given: object, **named: object) -> None:
            found = kernel.warmup(*given, grid=grid, **named)
            self.compiled[found.hash] = (found, self.card.safe_tiles)

        super().launch({tuple(grid): compile_for}, grid, *arguments, **settings)


def describe(kernel: Any, is_safe_tile: bool) -> Compiled:
    usage = machine_code.cuobjdump(kernel.asm["cubin"], "-res-usage")
    registers, stack = (int(re.findall(rf"{field}:(\d+)", usage)[0]) for field in ("REG", "STACK"))
    names = kernel.src.fn.arg_names
    fixed = {names[at]: getattr(value, "value", value) for (at, *_), value in kernel.src.constants.items()}
    shown = " ".join(
        name if name == "SUPERBLOCKS" else f"{name}={value}"
        for name, value in fixed.items()
        if name.isupper() and name != "OVERLAP" and value
    )
    instructions = re.findall(r"\b(wgmma|tcgen05\.mma|mma\.sync)\b", kernel.asm["ptx"])
    operands = kernel.src.signature.get("weights") or kernel.src.signature.get("cache")
    in_float32 = operands == "*fp32" or "*fp32" in (
        kernel.src.signature.get("x"),
        kernel.src.signature.get("q"),
    )
    cores = "+".join(sorted(set(instructions)))
    sass = machine_code.instructions_of(machine_code.cuobjdump(kernel.asm["cubin"], "-sass"))
    early_accesses = machine_code.accesses_before_wait(sass) if fixed["OVERLAP"] else 0
    loops = machine_code.wavefronts_of_matmul_loops(kernel.asm["ptx"])
    wavefronts = max(
        loops, key=lambda each: (each.made - each.ideal, each.made), default=machine_code.Wavefronts(0, 0)
    )
    buffers = re.findall(r"local_alloc\s+: \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", kernel.asm["ttgir"])
    return Compiled(
        *(kernel.name, shown, kernel.metadata.shared, registers, stack, cores, in_float32),
        *(
            len(machine_code.wgmma_races(sass)),
            early_accesses,
            wavefronts,
            max(map(int, buffers), default=0),
            is_safe_tile,
        ),
    )


# A case makes a model's `hidden`, and says how many tokens each sequence gets in each step.
Case = Callable[[Weights], tuple[Any, Sequence[Sequence[int]]]]


def stored(weights: Any, outputs: int, coding: Coding | None, size: int = 128, inputs: int = 512) -> Any:
    if coding is None:
        return weights.matrix(outputs, inputs)
    # A group size that is no power of two stands for act-order on uneven shards.
    return weights.quantized(Drawn(outputs, inputs, coding, size, size % 32 != 0))


def matmul(coding: Coding | None, size: int = 128, rows: Sequence[int] = (1, 32, 64, 300)) -> Case:
    def case(weights: Any) -> Any:
        matrix = stored(weights, 512, coding, size)
        bias = weights.vector(512) if size == 32 else None
        return lambda ops: ops.linear(ops.embed(matrix, 0), matrix, bias), [[count] for count in rows]

    return case


def ggml_matmul(name: str, inputs: range = range(512)) -> Case:
    def case(weights: Any) -> Any:
        weights.all.append(matrix := matrix_of(random_tensor(name, 512, 512), inputs))
        return lambda ops: ops.linear(ops.embed(matrix, 0), matrix, None), [[1], [32], [64], [300]]

    return case


def mixture(coding: Coding | None, routing: Routing, count: int, size: int = 128) -> Case:
    def case(weights: Any) -> Any:
        table = weights.matrix(8, 512)
        weights.all.append(router := Matrix(weights.matrix(count, 512).slices, count, 512, exact=True))
        ups = stored(weights, 256, coding, size)
        downs = stored(weights, 512, coding, size, 128)
        experts = Experts(0, [ups] * 8, [downs] * 8, "silu")
        bias = weights.vector(count) if routing.scores else None

        def hidden(ops: Any) -> Any:
            x = ops.embed(table, 0)
            return ops.experts(x, ops.route(ops.linear(x, router, None), routing, bias), experts)

        return hidden, [[1], [32], [64], [300]]

    return case


def attending(heads: int, kv_heads: int, key_dim: int, value_dim: int, **options: Any) -> Case:
    share = ShardPlan(0, 1).heads(heads, kv_heads)
    return lambda weights: (attention(weights, share, key_dim, value_dim, **options), [[1, 300]])


def layer(weights: Any) -> Any:
    """Builds Llama's decoder layer, without its matmuls."""
    table = weights.matrix(8, 6144)
    norm = weights.vector(4096)
    head_norm = weights.vector(128)
    rotary = Rotary(lambda _: torch.ones(64))
    cache = LayerCache(8, 128, 128)

    def hidden(ops: Any) -> Any:
        q, k, v = ops.columns(ops.embed(table, 0), [4096, 1024, 1024])
        q, k = (ops.rotate(ops.rms_norm(x, head_norm, 1e-6), rotary, 128) for x in (q, k))
        x = ops.attend(q, k, v, cache, ShardPlan(0, 1).heads(32, 8), Scoring(1.0))
        return ops.activate(ops.rms_norm(ops.add(x, x), norm, 1e-6), "silu", x)

    return hidden, [[1, 300]]


def other_row_ops(weights: Any) -> Any:
    table, norm = weights.matrix(8, 12288), weights.vector(12288)
    turn = Rotary(lambda _: torch.ones(48), limit=RotaryLimit(16, recomputes=True))
    adjacent = Rotary(lambda _: torch.ones(32), adjacent=True)

    def hidden(ops: Any) -> Any:
        x = ops.rotate(ops.rotate(ops.embed(table, 0), turn, 96), adjacent, 192, 128)
        for function in ("gelu", "gelu_tanh", "relu", "tanh"):
            x = ops.activate(x, function)
        x = ops.activate(ops.columns(x, [1, 12287])[0], "sigmoid", ops.activate(x, Clamped(1.702, 7.0), x))
        return ops.scale(ops.layer_norm(ops.add(x, x), norm, norm, 1e-6), 2.0, norm)

    return hidden, [[1]]


def compressed(weights: Any) -> Any:
    """Builds DeepSeek-V4's attention over compressed entries and a window."""
    widths = [64 * 512, 512, 2048]
    table, biases = weights.matrix(8, sum(widths)), weights.vector(4 * 1024)
    latest, entries, window = EntryCache(2048), EntryCache(512, 4), EntryCache(512)
    scoring, rotary = Scoring(1.0, sinks=weights.vector(64)), Rotary(lambda _: torch.ones(32), adjacent=True)

    def hidden(ops: Any) -> Any:
        q, new, projected = ops.columns(ops.embed(table, 0), widths)
        pooled = ops.rotate(ops.pool(projected, latest, 4, 2, biases), rotary, 512, 448, shift=3)
        writes = [(pooled, entries), (new, window)]
        return ops.attend_sparse(q, writes, None, ShardPlan(0, 1).heads(64, 1), scoring, 512)

    return hidden, [[1, 40]]


def sparse_by_groups(weights: Any) -> Any:
    """Builds Qwen4's attention, whose indexer chooses groups of tokens."""
    widths = [16 * 256, 4 * 256, 4 * 128, 128]
    table = weights.matrix(8, sum(widths))
    latest, keys, entries = EntryCache(128), EntryCache(128, 4), EntryCache(4 * 256)

    def hidden(ops: Any) -> Any:
        q, new, index_q, index_k = ops.columns(ops.embed(table, 0), widths)
        selected = ops.select_entries(index_q, None, ops.pool(index_k, latest, 4), keys, 512, as_tokens=True)
        return ops.attend_sparse(q, [(new, entries)], selected, ShardPlan(0, 1).heads(16, 2), Scoring(1.0))

    return hidden, [[1, 40]]


def mamba(weights: Any) -> Any:
    widths = [2 * 8 * 128 + 64 * 64, 64]
    table, taps, bias = (
        weights.matrix(8, sum(widths)),
        weights.vector(4 * widths[0]),
        weights.vector(widths[0]),
    )
    learnt, norm = tuple(weights.vector(64) for _ in range(3)), weights.vector(4096)
    latest, state = LayerState((3, widths[0])), LayerState((64, 128, 64))

    def hidden(ops: Any) -> Any:
        x, steps = ops.columns(ops.embed(table, 0), widths)
        x = ops.convolve(x, taps, latest, bias)
        x = ops.scan(x, steps, learnt, (0.0, 100.0), state, ShardPlan(0, 1).heads(64, 8))
        return ops.norm_runs(x, ops.dot_runs(x, x, 512, 0, 8), norm, 512, 0, 1e-6)

    return hidden, [[1, 40]]


def streams(weights: Any) -> Any:
    """Builds a hyper-connection of four streams, and the other ops that work on a row alone."""
    table, scales, bases = weights.matrix(8, 4 * 4096 + 24), weights.vector(3), weights.vector(24)
    by_token = weights.vector(8 * 6)

    def hidden(ops: Any) -> Any:
        x, logits = ops.columns(ops.embed(table, 0), [4 * 4096, 24])
        reads, _, mixing = ops.columns(ops.stream_weights(logits, scales, bases, 4, 20, 1e-6), [4, 4, 16])
        ops.route_by_token(logits, Routing(6, True, Scores.SQRT_SOFTPLUS), by_token)
        parts = [ops.mix_streams(x, reads, 4096, 1), ops.mix_streams(x, mixing, 4096, 4)]
        return ops.scale_by_position(ops.activate(ops.concatenate(parts), "relu2"), Temperature(0.1, 8192))

    return hidden, [[1, 40]]


def by_head(weights: Any) -> Any:
    slices = weights.matrix(512, 128).slices * 2
    weights.all.append(matrix := Matrix(slices, 1024, 128, heads=2))
    table = weights.matrix(8, 384)
    return lambda ops: ops.linear_by_head(ops.embed(table, 0), matrix), [[1], [32], [64], [300]]


def adapted(weights: Any) -> Any:
    """Builds an embedding, a matmul and experts that adapters change."""
    directory, pool = Buffer((), 3 * 64, rows=3, is_integer=True), Buffer((), 2 << 16, rows=2)
    weights.all += [directory, pool]
    matrix, site = weights.matrix(512, 512), AdapterSite(0, directory, pool, 48)
    experts = Experts(0, [weights.matrix(256, 512)] * 8, [weights.matrix(512, 128)] * 8, "silu", site=site)

    def hidden(ops: Any) -> Any:
        slots = ops.adapter_slots(2)
        x = ops.adapt(ops.embed(matrix, 0), None, slots, site)
        x = ops.adapt(ops.linear(x, matrix, None), x, slots, site)
        mixed = ops.experts(x, ops.route(ops.columns(x, [8, 504])[0], Routing(2, True), None), experts)
        *earlier, last = ops.take_nodes()
        for node in (*earlier, replace(last, slots=slots)):
            ops._emit(node)
        return mixed

    return hidden, [[1], [300]]


def tower(weights: Any) -> Any:
    """Builds attention that goes both ways within windows, and Gemma 4's clipping."""
    reaches = {"ahead": StepInput.WINDOW_AHEAD, "behind": StepInput.WINDOW_BEHIND}
    attend, bounds = attention(weights, ShardPlan(0, 1).heads(16, 16), 72, 72, **reaches), weights.vector(2)
    return lambda ops: ops.clamp(attend(ops), bounds), [[300]]


CASES: dict[str, Case] = {
    "layer": layer,
    "dense": matmul(None),
    "int4": matmul(INT4),
    "int4-groups-of-32": matmul(Coding(4, 8), 32),
    "int4-act-order-uneven": matmul(INT4, 100),
    "int4-symmetric": matmul(Coding(4, 8)),
    "int8": matmul(Coding(8, 128)),
    "int8-zero-points": matmul(Coding(8, None)),
    "nf4": matmul(NF4, 64),
    "fp8": matmul(FP8),
    "experts-dense": mixture(None, Routing(2, True), 8),
    "experts-int4-act-order": mixture(INT4, Routing(2, False, Scores.SOFTMAX, 8, 3), 160, 100),
    "experts-fp8": mixture(FP8, Routing(8, True, Scores.SIGMOID, 8, 4, 2), 256),
    "nvfp4": matmul(Coding(4, 0, CodeType.NVFP4)),
    "mxfp4": matmul(Coding(4, 0, CodeType.MXFP4)),
    "experts-int4-symmetric": mixture(Coding(4, 8), Routing(2, True), 8),
    "experts-mxfp4": mixture(Coding(4, 0, CodeType.MXFP4), Routing(4, True), 32),
    "attention-fp8-cache": attending(32, 8, 128, 128, kept_as=torch.float8_e4m3fn),
    "attention-int8-cache": attending(32, 8, 128, 128, kept_as=torch.int8),
    "attention-int4-cache": attending(32, 8, 128, 128, kept_as=INT4_CACHE),
    **{name: ggml_matmul(name) for name in TYPE_NAMES if "FP4" not in name},
    "Q4_K-uneven": ggml_matmul("Q4_K", range(171, 512)),
    "attention-sinks": lambda weights: attending(64, 8, 64, 64, sinks=weights.vector(64))(weights),
    "recurrent": lambda weights: (recurrence(weights, ShardPlan(0, 1).heads(32, 16), 128, 128), [[1, 40]]),
    "recurrent-mamba": mamba,
    "sparse-latent": lambda weights: (indexed_attention(weights, 128, 512, 64, 64, 128, 2048), [[1, 40]]),
    "sparse-compressed": compressed,
    "sparse-by-groups": sparse_by_groups,
    "streams": streams,
    "by-head": by_head,
    "adapters": adapted,
    "tower": tower,
    "attention-two-way-windowed": attending(8, 4, 256, 256, window=2047, ahead=StepInput.AHEAD),
    "other-row-ops": other_row_ops,
    "heads-of-64-alibi": attending(71, 1, 64, 64, alibi=Alibi(torch.ones(71), 1.0)),
    "heads-of-96-windowed": attending(4, 4, 96, 96, window=2047),
    "heads-of-256-capped": attending(8, 4, 256, 256, cap=50.0),
    "latent": attending(128, 1, 64, 512, latent=True),
    "latent-few-heads": attending(16, 1, 64, 512, latent=True),
    "latent-expanded": lambda weights: (latent_attention(weights, 16, 512, 128, 64, 128), [[1, 300]]),
}


SAMPLING = "sampling"
# Each of these is also compiled as it runs once it has stepped down as far as our kernels go.
CASES |= {
    f"safe-{name}": CASES[name] for name in ("layer", "int4", "fp8", "experts-mxfp4", "latent", "recurrent")
}


def compile_sampling(queue: CompilingQueue) -> None:
    """GPT-2's vocabulary leaves rows unaligned, and Llama's does not."""
    integers = torch.zeros(16, dtype=torch.int32)
    recall_tokens(queue, integers, integers)
    for vocabulary in (50257, 128256):
        row = SampleRow(0, SamplingParams.of(Sampling()), integers.numpy(), len(integers), allowed=b"\xff")
        sampler = DeviceSampler(queue, vocabulary, integers)
        sampler.admit(row.slot, row.params, row.tokens)
        sampler.sample(torch.zeros(1, vocabulary), [row])


def compile_case(name: str, queue: CompilingQueue, dtype: torch.dtype) -> None:
    if name == SAMPLING:
        return compile_sampling(queue)
    weights = Weights()
    backend = TritonBackend(queue, dtype, Alone())
    if name.startswith("safe-"):
        backend.choice.by_op = dict.fromkeys(TILED_OPS, SAFE)
    hidden, steps = CASES[name](weights)
    backend.load(weights.all, lambda _: None)
    sequences = [[0] * sum(counts) for counts in zip(*steps, strict=True)]
    run_steps(
        backend,
        hidden,
        sequences,
        steps,
        RECURRENT if "recurrent" in name else 2047 if "windowed" in name else 0,
    )


def launched_kernels() -> set[str]:
    """Gives all but the functions that kernels call, which have no `OVERLAP`."""
    modules = (import_module(f"{kernels.__name__}.{each.name}") for each in iter_modules(kernels.__path__))
    return {
        name
        for module in modules
        for name, each in vars(module).items()
        if "OVERLAP" in getattr(each, "arg_names", ())
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", type=int, choices=SHARED_BYTES, default=list(SHARED_BYTES))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--cases", nargs="+", choices=[*CASES, SAMPLING], default=[*CASES, SAMPLING])
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write each kernel's IR and PTX here")
    arguments = parser.parse_args()
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
    faults = count = 0
    missing = launched_kernels()
    for capability in arguments.cards:
        queue = CompilingQueue(capability)
        for dtype in arguments.dtypes:
            for name in arguments.cases:
                known = len(queue.compiled)
                compile_case(name, queue, getattr(torch, dtype))
                for kernel in starmap(describe, list(queue.compiled.values())[known:]):
                    missing.discard(kernel.name)
                    found = list(kernel.faults(capability))
                    faults, count = faults + len(found), count + 1
                    print(
                        f"sm_{capability} {dtype} {name}: {kernel.name}, {kernel.registers} registers,",
                        f"{kernel.stack_bytes} B stack, {kernel.shared_bytes / 1024:.0f} KiB shared",
                        *(
                            ["{}/{} wavefronts".format(*kernel.wavefronts), f"{kernel.buffers} buffers"]
                            if kernel.tensor_cores
                            else []
                        ),
                        *filter(
                            None,
                            [kernel.tensor_cores, kernel.settings, *(f"FAULT: {each}" for each in found)],
                        ),
                        flush=True,
                    )
        for kernel, _ in queue.compiled.values() if arguments.keep else ():
            for stage in ("ttgir", "ptx"):
                (arguments.keep / f"{kernel.name}-{kernel.hash[:8]}.{stage}").write_text(kernel.asm[stage])
    if (
        missing
        and len(set(arguments.cases)) > len(CASES)
        and max(arguments.cards) >= 89
        and arguments.dtypes != ["float32"]
    ):
        print(f"FAULT: no case launches {sorted(missing)}")
        faults += len(missing)
    print(f"{count} kernels compiled with Triton {triton.__version__}, with {faults} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
