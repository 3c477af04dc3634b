"""Compares each kernel that a model will use with the reference, on this card and these weights.

It meets every tile that a step can, so it also leaves nothing for a request to compile.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.backend import TritonBackend
from shardline.backends.triton.card import MAX_PACKED_ROWS
from shardline.backends.triton.matrices import Kind
from shardline.backends.triton.program import Instruction
from shardline.backends.triton.queue import Queue
from shardline.graph.interface import (
    BLOCK_TOKENS,
    Capacity,
    Experts,
    LayerCache,
    LayerState,
    Model,
    Rotary,
    Routing,
    Scoring,
    StepInputs,
)
from shardline.graph.trace import COLLECTIVES, Trace, Value
from shardline.weights.handles import Matrix, Vector

# Of a row's length. The reference rounds too, and FP8 keeps three bits.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 8e-3, torch.bfloat16: 4e-2}
FP8_TOLERANCE = 0.12
# One for each tile of a product, and one beyond them.
ROW_COUNTS = (3, 24, 50, 100, MAX_PACKED_ROWS + 20)
# The interpreter is slow and compiles nothing, so it gets this one count instead.
INTERPRETED_ROWS: int | None = 5
# Where the sequences of one token stand, and how long one may be.
CONTEXTS, LONGEST = (290, 0, 37), 300
# A step of so many rows has as many sequences, which is too many to split their keys.
CROWD = 200
# The reference multiplies expert by expert, so only a few of each kind are chosen.
EXPERTS_A_KIND = 2


def find_faults(backend: TritonBackend, model: Model, max_tokens: int) -> dict[str, str]:
    """What is wrong with each op that fails. Ops that the back end has replaced are left out."""
    test = SelfTest(backend, model, max_tokens)
    faults: dict[str, str] = {}
    for instruction in test.instructions():
        if fault := fault_of(partial(test.run, instruction), backend.queue):
            faults |= dict.fromkeys(instruction.ops, fault)
    return faults


def fault_of(test: Callable[[], str], queue: Queue) -> str:
    """A kernel that does not compile or launch has failed too."""
    try:
        return test()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        # After a fault on the card nothing works any more, and this raises.
        queue.mark()()
        return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"


class SelfTest:
    def __init__(self, backend: TritonBackend, model: Model, max_tokens: int) -> None:
        self._backend = backend
        self._device = backend.queue.device
        self._dtype = backend.store.dtype
        self._max_tokens = max_tokens
        self._seeded = torch.Generator(self._device).manual_seed(0)
        groups = Trace(model, backend.collective.plan.ranks).groups
        self._inputs = StepInputs(
            Capacity(max_tokens, CROWD + ceil_div(max_tokens, LONGEST), LONGEST), groups
        )
        # An op that reads the tables gets at most one prompt. Attention's crowd needs a block for each.
        long = len(CONTEXTS) + 1
        per_sequence = ceil_div(LONGEST, BLOCK_TOKENS)
        self._blocks = long * per_sequence + CROWD
        for table in self._inputs.tables.values():
            table[:CROWD, 0] = torch.arange(self._blocks - CROWD, self._blocks)
            table[:long] = torch.arange(long * per_sequence).view(per_sequence, -1).flip(1).T
        self._runner = backend.bind(model, self._inputs, dict.fromkeys(groups, 1))

    def instructions(self) -> Iterator[Instruction]:
        program = self._runner.program
        replayable = self._runner.trace.replayable
        distinct = {
            (each.method, *map(self._essence, each.arguments)): each
            for each in ((*program.body, *program.head) if replayable else program.unfused.values())
        }
        skipped = {*COLLECTIVES, *self._backend.replaced}
        return (each for each in distinct.values() if skipped.isdisjoint(each.ops))

    def run(self, instruction: Instruction) -> str:
        faults = (self._compare(instruction, rows) for rows in self._row_counts(instruction))
        return next(filter(None, faults), "")

    def _row_counts(self, instruction: Instruction) -> list[int]:
        counts = list(ROW_COUNTS)
        if self._backend.queue.card.interpreted and INTERPRETED_ROWS:
            counts = [INTERPRETED_ROWS]
        elif instruction.method == "experts":
            # A tile goes by the rows that each expert can expect.
            _, routes, experts = instruction.arguments
            counts = [max(rows, rows * len(experts.downs) // routes.width) for rows in counts]
        elif "attend" in instruction.ops:
            counts = [counts[0], CROWD, counts[-1]]
        elif not self._kinds(instruction):
            counts = counts[1:2]
        return sorted({min(rows, self._max_tokens) for rows in counts})

    def _compare(self, instruction: Instruction, rows: int) -> str:
        runner = self._runner
        self._begin_step(instruction, rows)
        given = self._activations(instruction, rows)
        # Only the layer under test has a cache of any size.
        layers = [each for each in instruction.arguments if isinstance(each, LayerCache)]
        caches = [
            self._random(self._blocks * BLOCK_TOKENS, each.heads, each.width).to(each.kept_as(self._dtype))
            for each in layers
        ]
        runner.reference.caches.update(zip(layers, caches, strict=True))
        for state in (each for each in instruction.arguments if isinstance(each, LayerState)):
            caches.append(self._random(len(CONTEXTS) + 1, *state.shape, dtype=torch.float32))
            runner.reference.states[state] = caches[-1]
        before = [cache.clone() for cache in caches]

        found = dict(given)
        instruction.run(runner.ops, found)
        results = [
            *(found[at] for at in instruction.results),
            *(cache.flatten(1).clone() for cache in caches),
        ]
        for cache, content in zip(caches, before, strict=True):
            cache.copy_(content)
        for member in runner.program.members(instruction):
            member.run(runner.reference, given)
        expected = [*(given[at] for at in instruction.results), *(cache.flatten(1) for cache in caches)]

        if instruction.method == "route":
            results, expected = ([*routes.chunk(2, dim=1)] for (routes,) in (results, expected))
        rounded = any(cache.dtype.itemsize == 1 for cache in caches) or any(
            runner.ops.matmuls.quantizes_to_fp8(kind, rows) for kind in self._kinds(instruction)
        )
        tolerance = FP8_TOLERANCE if rounded else TOLERANCES[expected[0].dtype]
        for local, theirs in zip(results, expected, strict=True):
            if not (error := _worst_error(local, theirs)) <= tolerance:
                return f"on {rows} rows it is off by {error:.2g} of the reference's result"
        return ""

    def _begin_step(self, instruction: Instruction, rows: int) -> None:
        inputs = self._inputs
        spans = [(start, 1) for start in CONTEXTS[:rows]]
        if rows == CROWD:
            spans += [(slot % BLOCK_TOKENS, 1) for slot in range(len(spans), rows)]
        counts = [min(LONGEST, rows - done) for done in range(len(spans), rows, LONGEST)]
        spans += [(min(19, LONGEST - count), count) for count in counts]
        for slot, (end, (start, count)) in enumerate(
            zip(accumulate(n for _, n in spans), spans, strict=True)
        ):
            inputs.spans[slot] = torch.tensor([slot, start, count])
            inputs.positions[end - count : end, 0] = torch.arange(start, start + count)
        ids = torch.arange(rows) * 7919
        if instruction.method == "embed":
            table, first, _ = instruction.arguments
            ids = ids % (table.outputs + 1) + first
        inputs.token_ids[:rows, 0] = ids
        outputs = min(rows, len(inputs.picked))
        inputs.picked[:outputs, 0] = torch.arange(outputs) * 5 % rows
        self._runner.inputs.send(rows, outputs)
        self._runner.reference.read_inputs(rows, outputs)

    def _activations(self, instruction: Instruction, rows: int) -> dict[int, Tensor]:
        nodes = self._runner.trace.nodes
        dtype = torch.float32 if instruction.method == "route" else None
        tensors = {at: self._random(rows, nodes[at].shape.width, dtype=dtype) for at in instruction.read}
        if instruction.method == "experts":
            _, routes, experts = instruction.arguments
            tensors[routes.producer] = self._routes(rows, routes.width // 2, experts)
        return tensors

    def _random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._seeded, device=self._device, dtype=dtype or self._dtype)

    def _routes(self, rows: int, chosen: int, experts: Experts) -> Tensor:
        by_kind: dict[Hashable, list[int]] = {}
        for number, matrices in enumerate(
            zip(experts.gates_and_ups, experts.downs, strict=True), experts.first
        ):
            by_kind.setdefault(tuple(map(self._essence, matrices)), []).append(number)
        held = [number for numbers in by_kind.values() for number in numbers[-EXPERTS_A_KIND:]]
        beyond = experts.first + len(experts.downs)
        candidates = torch.tensor([*held, *range(beyond, beyond + max(1, chosen - len(held)))])
        numbers = candidates[(torch.arange(rows)[:, None] + torch.arange(chosen)) % len(candidates)]
        return torch.cat([numbers, torch.linspace(0.2, 1, rows * chosen).view(rows, -1)], 1).to(self._device)

    def _kinds(self, instruction: Instruction) -> list[Kind]:
        return [kind for each in instruction.arguments for kind in self._kinds_of(each)]

    def _kinds_of(self, argument: object) -> Sequence[Kind]:
        if isinstance(argument, Experts):
            return [group.first.kind for groups in self._backend.store.experts(argument) for group in groups]
        return (
            [part.kind for part in self._backend.store.parts[argument]]
            if isinstance(argument, Matrix)
            else ()
        )

    def _essence(self, argument: object) -> Hashable:
        """What of an argument decides which kernel runs."""
        match argument:
            case Value():
                return argument.start, argument.width, self._runner.trace.nodes[argument.producer].shape.width
            case Matrix():
                return frozenset(self._kinds_of(argument))
            case Experts():
                return frozenset(self._kinds_of(argument)), argument.activation, len(argument.biases)
            case Routing():
                return replace(argument, factors=None)
            case Vector():
                return argument.size
            case LayerCache() | LayerState():
                return tuple(vars(argument).values())
            case Rotary():
                return argument.width, argument.adjacent, argument.limit
            case Scoring():
                return argument.cap, argument.alibi is None, argument.sinks is None
        return argument


def _worst_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.float(), expected.float()
    lengths = expected.norm(dim=1)
    return float(((found - expected).norm(dim=1) / lengths.clamp(min=lengths.mean() + 1e-30)).max())
