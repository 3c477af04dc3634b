"""Compares each kernel that a model will use with the reference, on this card and these weights.

It meets every tile that a step can, so it also leaves nothing for a request to compile.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.host_sampler import HostSampler
from shardline.backends.reference.sampler import sample_tokens
from shardline.backends.triton.candidates import PLAIN_TORCH
from shardline.backends.triton.card import BLOCK_SIZE, MAX_PACKED_ROWS
from shardline.backends.triton.inputs import recall_tokens
from shardline.backends.triton.matrices import Kind
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.runner import TritonRunner
from shardline.backends.triton.sampler import DeviceSampler
from shardline.graph.attributes import Experts, Rotary, Routing, Scoring
from shardline.graph.cache import CacheGroup, CacheSpec, LayerCache, LayerState
from shardline.graph.execution import HostNode, Tensors, run_node
from shardline.graph.inputs import Capacity, StepInput, last_sampled_by
from shardline.graph.nodes import Attend, Embed, Fused, MixExperts, Node, Route, TensorSpec, Value
from shardline.graph.sampling import SampleRow, SamplingParams
from shardline.proto import shard_pb2 as protocol
from shardline.weights.handles import Matrix, Vector

# Errors are relative to a row's length. The reference rounds too, and FP8 keeps only three bits.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 8e-3, torch.bfloat16: 4e-2}
FP8_TOLERANCE = 0.12
# There is one count for each tile of a matmul, and one beyond them.
ROW_COUNTS = (3, 24, 50, 100, MAX_PACKED_ROWS + 20)
# The interpreter is slow and compiles nothing, so it gets this one count instead.
INTERPRETED_ROWS: int | None = 5
# The positions of the sequences that decode, and the length that no sequence passes.
CONTEXTS = (290, 0, 37)
LONGEST = 300
# A step of so many rows has as many sequences, which is too many to split their keys.
CROWD = 200
# The reference multiplies expert by expert, so only a few of each kind are chosen.
EXPERTS_A_KIND = 2

MakeRunner = Callable[[Capacity, Mapping[CacheGroup, int]], TritonRunner]


def find_faults(make_runner: MakeRunner, groups: Sequence[CacheGroup], max_tokens: int) -> dict[str, str]:
    """Says what is wrong with each op that fails. Ops that plain torch computes already are left out."""
    capacity = Capacity(max_tokens, CROWD + ceil_div(max_tokens, LONGEST), LONGEST)
    runner = make_runner(capacity, dict.fromkeys(groups, 1))
    test = SelfTest(runner)
    faults: dict[str, str] = {}
    with _with_stubs(runner) as nodes:
        for node in test.distinct(nodes):
            if fault := _fault_of(partial(test.run, node), runner.queue):
                faults |= {member.op: fault for member in _members(node)}
    return faults


@contextmanager
def _with_stubs(runner: TritonRunner) -> Iterator[list[Node]]:
    """Gives the runner's nodes, with stubs for the offloaded ones. The stubs' weights are held meanwhile."""
    stubs = [stub for node in runner.graph.nodes if isinstance(node, HostNode) for stub in node.stubs()]
    matrices = list(dict.fromkeys(matrix for stub in stubs for matrix in stub.matrices))
    runner.store.load(matrices, lambda count: None)
    yield [*(node for node in runner.graph.nodes if not isinstance(node, HostNode)), *stubs]
    for matrix in matrices:
        runner.store.drop(matrix)


def _fault_of(test: Callable[[], str], queue: Queue) -> str:
    """A kernel that does not compile or launch has failed too."""
    try:
        return test()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        # After a fault on the card nothing works any more, and this raises.
        queue.mark()()
        return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"


def _members(node: Node) -> Sequence[Node]:
    return node.members if isinstance(node, Fused) else [node]


class SelfTest:
    def __init__(self, runner: TritonRunner) -> None:
        self._runner = runner
        self._store = runner.store
        self._device = runner.queue.device
        self._seeded = torch.Generator(self._device).manual_seed(0)
        # An op that reads the block tables gets at most one prompt. Attention's crowd needs a block for each.
        long_sequences = len(CONTEXTS) + 1
        blocks_each = ceil_div(LONGEST, BLOCK_SIZE)
        self._blocks = long_sequences * blocks_each + CROWD
        for table in runner.inputs.block_tables.values():
            table[:CROWD, 0] = torch.arange(self._blocks - CROWD, self._blocks)
            table[:long_sequences] = (
                torch.arange(long_sequences * blocks_each).view(blocks_each, -1).flip(1).T
            )

    def distinct(self, nodes: Sequence[Node]) -> list[Node]:
        """Gives one node for each way in which a kernel is launched. Collectives are left out."""
        choice = self._runner.choice
        tested = (
            node
            for node in nodes
            if all(member.op and choice.of(member.op) is not PLAIN_TORCH for member in _members(node))
        )
        return list(
            {(type(node), *map(self._essence, vars(node).values())): node for node in tested}.values()
        )

    def run(self, node: Node) -> str:
        faults = (self._compare(node, rows) for rows in self._row_counts(node))
        return next(filter(None, faults), "")

    def _row_counts(self, node: Node) -> list[int]:
        counts = list(ROW_COUNTS)
        if self._runner.queue.card.interpreted and INTERPRETED_ROWS:
            counts = [INTERPRETED_ROWS]
        elif isinstance(node, MixExperts):
            # A tile goes by the rows that each expert can expect.
            counts = [max(rows, rows * len(node.experts.downs) // node.routes.width) for rows in counts]
        elif isinstance(_members(node)[-1], Attend):
            counts = [counts[0], CROWD, counts[-1]]
        elif not node.matrices:
            counts = counts[1:2]
        return sorted({min(rows, self._runner.inputs.capacity.tokens) for rows in counts})

    def _compare(self, node: Node, rows: int) -> str:
        runner = self._runner
        self._begin_step(node, rows)
        given = self._activations(node, rows)
        # Only the layer under test has a cache of any size.
        caches = {spec: self._random_cache(spec) for spec in node.caches}
        runner.reference.caches.update(caches)
        before = [cache.clone() for cache in caches.values()]

        found = given.copy()
        run_node(node, runner.kernels, found)
        results = [found.held[tensor] for tensor in node.outputs]
        results += [cache.flatten(1).clone() for cache in caches.values()]
        for cache, content in zip(caches.values(), before, strict=True):
            cache.copy_(content)
        for member in _members(node):
            run_node(member, runner.reference, given)
        expected = [given.held[tensor] for tensor in node.outputs]
        expected += [cache.flatten(1) for cache in caches.values()]

        if isinstance(node, Route):
            # The experts' numbers would hide an error in their much smaller weights.
            results = list(results[0].chunk(2, dim=1))
            expected = list(expected[0].chunk(2, dim=1))
        has_fp8_cache = any(cache.dtype.itemsize == 1 for cache in caches.values())
        has_fp8_matmul = any(runner.triton.matmuls.quantizes_to_fp8(kind, rows) for kind in self._kinds(node))
        tolerance = FP8_TOLERANCE if has_fp8_cache or has_fp8_matmul else TOLERANCES[expected[0].dtype]
        for result, truth in zip(results, expected, strict=True):
            if not (error := _worst_error(result, truth)) <= tolerance:
                return f"on {rows} rows it is off by {error:.2g} of the reference's result"
        return ""

    def _begin_step(self, node: Node, rows: int) -> None:
        inputs = self._runner.inputs
        # Each span is a first position and a token count. A few sequences decode, and prompts fill the rest.
        spans = [(start, 1) for start in CONTEXTS[:rows]]
        if rows == CROWD:
            spans += [(slot % BLOCK_SIZE, 1) for slot in range(len(spans), rows)]
        counts = [min(LONGEST, rows - done) for done in range(len(spans), rows, LONGEST)]
        spans += [(min(19, LONGEST - count), count) for count in counts]
        row = 0
        for slot, (start, count) in enumerate(spans):
            inputs.spans[slot] = torch.tensor([slot, start, count])
            inputs.named[StepInput.POSITIONS][row : row + count, 0] = torch.arange(start, start + count)
            row += count
        ids = torch.arange(rows) * 7919
        if isinstance(node, Embed):
            ids = ids % (node.table.outputs + 1) + node.first
        inputs.named[StepInput.TOKEN_IDS][:rows, 0] = ids
        logits_rows = min(rows, inputs.capacity.logits_rows)
        inputs.named[StepInput.LOGITS_INDICES][:logits_rows, 0] = torch.arange(logits_rows) * 5 % rows
        self._runner.device_inputs.send(rows, logits_rows)
        self._runner.reference.begin_step(rows, logits_rows)

    def _activations(self, node: Node, rows: int) -> Tensors:
        dtype = torch.float32 if isinstance(node, Route) else self._store.dtype
        tensors = {value.tensor: self._random(rows, value.tensor.width, dtype=dtype) for value in node.inputs}
        if isinstance(node, MixExperts):
            tensors[node.routes.tensor] = self._routes(rows, node.routes.width // 2, node.experts)
        return Tensors(tensors)

    def _random_cache(self, spec: CacheSpec) -> Tensor:
        if isinstance(spec, LayerState):
            return self._random(len(CONTEXTS) + 1, *spec.shape, dtype=torch.float32)
        values = self._random(self._blocks * BLOCK_SIZE, spec.heads, spec.width, dtype=self._store.dtype)
        return values.to(spec.kept_as(self._store.dtype))

    def _random(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self._seeded, device=self._device, dtype=dtype)

    def _routes(self, rows: int, chosen: int, experts: Experts) -> Tensor:
        """Rows choose a few local experts of each kind, and some that another rank would hold."""
        by_kind: dict[Hashable, list[int]] = {}
        pairs = zip(experts.gates_and_ups, experts.downs, strict=True)
        for number, matrices in enumerate(pairs, experts.first):
            by_kind.setdefault(tuple(map(self._essence, matrices)), []).append(number)
        local = [number for numbers in by_kind.values() for number in numbers[-EXPERTS_A_KIND:]]
        beyond = experts.first + len(experts.downs)
        candidates = torch.tensor([*local, *range(beyond, beyond + max(1, chosen - len(local)))])
        numbers = candidates[(torch.arange(rows)[:, None] + torch.arange(chosen)) % len(candidates)]
        return torch.cat([numbers, torch.linspace(0.2, 1, rows * chosen).view(rows, -1)], 1).to(self._device)

    def _kinds(self, node: Node) -> list[Kind]:
        return [submatrix.kind for matrix in node.matrices for submatrix in self._store.submatrices[matrix]]

    def _essence(self, field: object) -> Hashable:
        """Gives what of a node's field decides which kernel runs."""
        match field:
            case Value():
                return field.start, field.width, field.tensor.width
            case TensorSpec() | tuple():
                # Outputs, scratch and members all follow from the other fields.
                return None
            case Matrix():
                return frozenset(submatrix.kind for submatrix in self._store.submatrices[field])
            case Experts():
                kinds = frozenset(
                    group.first.kind for groups in self._store.experts(field) for group in groups
                )
                return kinds, field.activation, len(field.biases)
            case Routing():
                return replace(field, factors=None), field.factors is None
            case Vector():
                return field.size
            case LayerCache() | LayerState():
                return tuple(vars(field).values())
            case Rotary():
                return field.width, field.adjacent, field.limit
            case Scoring():
                return field.cap, field.alibi is None, field.sinks is None
        return field


def _worst_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.float(), expected.float()
    lengths = expected.norm(dim=1)
    return float(((found - expected).norm(dim=1) / lengths.clamp(min=lengths.mean() + 1e-30)).max())


def sampling_fault(queue: Queue, vocabulary: int) -> str:
    return _fault_of(partial(_compare_samplers, queue, vocabulary), queue)


def _compare_samplers(queue: Queue, vocabulary: int) -> str:
    """Compares the sampling kernels with the host's sampler, on logits that are far from any tie."""
    history = np.arange(3, dtype=np.int32) % vocabulary
    kinds: Sequence[dict[str, Any]] = (
        {},
        {"temperature": 0.7, "top_k": 9, "top_p": 0.9},
        {"temperature": 2.0, "typical_p": 0.6, "repetition_penalty": 1.3, "presence_penalty": 0.4},
    )
    rows = []
    for slot, kind in enumerate(kinds):
        message = protocol.Sampling(seed=slot, logprobs=protocol.Sampling.PROCESSED, **kind)
        rows.append(SampleRow(slot, SamplingParams.of(message), history))
    if vocabulary > 1:
        rows[0].allowed = b"\xfe" * ceil_div(vocabulary, 8)
    logits = torch.randn(len(rows), vocabulary, generator=torch.Generator().manual_seed(0))
    logits[:, :: max(1, vocabulary // 20)] += 40
    logits = logits.to(queue.device)
    expected = HostSampler(sample_tokens).sample(logits.clone(), rows)()

    last_sampled = queue.empty(len(rows), dtype=torch.int32)
    sampler = DeviceSampler(queue, vocabulary, last_sampled)
    for row in rows:
        sampler.admit(row.slot, row.params, history)
    read = sampler.sample(logits, rows)
    recalled = queue.send(np.array([last_sampled_by(row.slot) for row in rows], np.int32))
    recall_tokens(queue, recalled, last_sampled)
    sampler.fence()()
    for found, again, wanted in zip(read(), recalled.tolist(), expected, strict=True):
        is_same = (
            found and wanted and found.id == again == wanted.id and abs(found.logprob - wanted.logprob) < 1e-3
        )
        if not is_same:
            return "it draws other tokens than the reference"
    return ""
