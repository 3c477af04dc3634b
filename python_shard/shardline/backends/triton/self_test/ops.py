"""Compares each kernel that a model will use with the reference, on this card and these weights.

It meets every tile that a step can, so it also leaves nothing for a request to compile.
"""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.reference import integer_cache
from shardline.backends.triton.arena import Arena
from shardline.backends.triton.candidates import deciding_op
from shardline.backends.triton.card import BLOCK_SIZE, MAX_PACKED_ROWS, Card
from shardline.backends.triton.matrices import Kind
from shardline.backends.triton.runner import TritonRunner
from shardline.backends.triton.self_test.adapters import plant_adapter
from shardline.backends.triton.self_test.errors import FP8_TOLERANCE, TOLERANCES, have_same_bits, worst_error
from shardline.graph.attributes import AdapterSite, Counting, Experts, GivenRows, Rotary, Routing, Scoring
from shardline.graph.cache import CacheGroup, CacheSpec, EntryCache, LayerCache, LayerState
from shardline.graph.execution import HostNode, Tensors, run_node
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity, Rows, StepInput
from shardline.graph.nodes import (
    Adapt,
    Attend,
    AttendSparse,
    Embed,
    Fused,
    MixExperts,
    Node,
    NormRuns,
    Route,
    RouteByToken,
    SelectEntries,
    SelectRows,
    TensorSpec,
    Value,
)
from shardline.weights.handles import Matrix, Vector

# There is one count for each tile of a matmul, and one beyond them.
ROW_COUNTS = (3, 24, 50, 100, MAX_PACKED_ROWS + 20)
# The interpreter is slow and compiles nothing, so it gets this one count instead.
INTERPRETED_ROWS: int | None = 5
# No sequence is longer. On a card this makes every kind of span split its keys.
LONGEST, LONGEST_INTERPRETED = 4400, 300
# So many sequences of a step decode. Prompts fill the rest.
DECODING = 3
# A step of so many rows has as many sequences, which is too many to split their keys.
CROWD = 200
# The reference multiplies expert by expert, so only a few of each kind are chosen.
EXPERTS_A_KIND = 2
TIMED_RUNS = 5

MakeRunner = Callable[[Capacity, Mapping[CacheGroup, int]], TritonRunner]
# A span is a sequence's first position in a step, and its token count. Its index is its slot.
Spans = Sequence[tuple[int, int]]


@contextmanager
def with_stubs(runner: TritonRunner) -> Iterator[list[Node]]:
    """Gives the runner's nodes, with stubs for the offloaded ones. The stubs' weights are held meanwhile."""
    stubs = [stub for node in runner.graph.nodes if isinstance(node, HostNode) for stub in node.stubs()]
    matrices = list(dict.fromkeys(matrix for stub in stubs for matrix in stub.matrices))
    runner.store.load(matrices, lambda count: None)
    yield [*(node for node in runner.graph.nodes if not isinstance(node, HostNode)), *stubs]
    for matrix in matrices:
        runner.store.drop(matrix)


def _members(node: Node) -> Sequence[Node]:
    return node.members if isinstance(node, Fused) else [node]


def _members_of(lists: Tensor, end: int) -> Tensor:
    """Takes numbers below `end`, or -1, and gives `[rows, end + 1]` with a 1 for each that a row lists."""
    places = lists.nan_to_num().long().clamp(-1, end - 1) + 1
    return lists.new_zeros(len(lists), end + 1).scatter_(1, places, 1.0)


class OpTest:
    def __init__(self, runner: TritonRunner, repeats: int) -> None:
        self.runner = runner
        self._repeats = repeats
        self._store = runner.store
        self._device = runner.queue.device
        self._capacity = runner.inputs.capacity
        self._seeded = torch.Generator(self._device).manual_seed(0)
        # An op that reads the block tables gets at most one prompt. Attention's crowd needs a block for each.
        self._long_blocks = (DECODING + 1) * ceil_div(self._capacity.positions, BLOCK_SIZE)

    @staticmethod
    def with_own_runner(
        make_runner: MakeRunner, graph: Graph, capacity: Capacity, card: Card, repeats: int
    ) -> "OpTest":
        longest = LONGEST_INTERPRETED if card.interpreted else LONGEST
        sequences = max(capacity.sequences, CROWD + ceil_div(capacity.tokens, longest))
        runner = make_runner(Capacity(capacity.tokens, sequences, longest), dict.fromkeys(graph.groups, 1))
        test = OpTest(runner, repeats)
        for table in runner.inputs.block_tables.values():
            table[:CROWD, 0] = torch.arange(CROWD) + test._long_blocks
            table[: DECODING + 1] = torch.arange(test._long_blocks).view(-1, DECODING + 1).flip(1).T
        return test

    def distinct(self, nodes: Iterable[Node]) -> dict[Hashable, Node]:
        """Gives one node for each way in which a kernel is launched. Collectives are left out."""
        tested = (node for node in nodes if deciding_op(node) and not isinstance(node, HostNode))
        return {(type(node), *map(self._essence, vars(node).values())): node for node in tested}

    def distinct_hidden(self) -> dict[Hashable, Node]:
        return self.distinct(self.runner.graph.entry_points["hidden"].nodes)

    def fault_of(self, node: Node) -> str:
        faults = (self._fault_on_rows(node, rows) for rows in self._row_counts(node))
        return next(filter(None, faults), "")

    def fault_in_large_step(self, cases: Sequence[Hashable]) -> str:
        """The `cases` are keys of `distinct_hidden`."""
        nodes = self.distinct_hidden()
        return next(filter(None, (self._fault_on_rows(nodes[case], self._large_rows) for case in cases)), "")

    def seconds_in_large_step(self, cases: Sequence[Hashable]) -> float:
        nodes = self.distinct_hidden()
        return sum(self._seconds_of(nodes[case], self._large_rows) for case in cases)

    def fault_at_end_of_cache(self, node: Node, blocks: Mapping[CacheGroup, int]) -> str:
        """Runs a short prompt in the last block of the runner's own cache."""
        regions = []
        for spec in node.caches:
            self.runner.inputs.block_tables[spec.group][0, 0] = blocks[spec.group] - 1
            cache = self.runner.reference.caches[spec]
            regions.append(cache[-(len(cache) // blocks[spec.group]) :].zero_())
        self.runner.inputs.copied_blocks[0] = 0
        return self._compare(node, [(0, min(3, self._capacity.tokens, self._capacity.positions))], regions)

    @property
    def _large_rows(self) -> int:
        return min(self._capacity.tokens, 2 * self.runner.queue.card.max_graph_tokens)

    def _row_counts(self, node: Node) -> list[int]:
        counts = list(ROW_COUNTS)
        if self.runner.queue.card.interpreted and INTERPRETED_ROWS:
            counts = [INTERPRETED_ROWS]
        elif isinstance(node, MixExperts):
            # A tile goes by the rows that each expert can expect.
            counts = [max(rows, rows * node.experts.count // node.routes.width) for rows in counts]
        elif deciding_op(node) == Attend.op:
            counts.append(CROWD)
        elif node.caches:
            counts = [counts[0], counts[-2]]
        elif not node.matrices:
            counts = counts[1:2]
        return sorted({min(rows, self._capacity.tokens) for rows in counts})

    def _spans(self, node: Node, rows: int) -> Spans:
        longest = self._capacity.positions
        spans = [(start, 1) for start in (longest - 10, 0, 37)[:rows]]
        if rows == CROWD and deciding_op(node) == Attend.op:
            spans += [(slot % BLOCK_SIZE, 1) for slot in range(len(spans), rows)]
        counts = [min(longest, rows - done) for done in range(len(spans), rows, longest)]
        # A prompt follows as long a prefix as there is room for.
        prefix = 19 if self.runner.queue.card.interpreted else longest
        return spans + [(min(prefix, longest - count), count) for count in counts]

    def _fault_on_rows(self, node: Node, rows: int) -> str:
        return self._compare(node, self._spans(node, rows), self._random_caches(node))

    def _compare(self, node: Node, spans: Spans, caches: Sequence[Tensor]) -> str:
        """`caches` has those parts of the node's caches that the step may change."""
        runner, rows = self.runner, self._begin_step(node, spans)
        given = self._activations(node, rows)
        before = [cache.clone() for cache in caches]

        def results_of(run: Callable[[Tensors], None]) -> list[Tensor]:
            tensors = given.copy()
            for cache, content in zip(caches, before, strict=True):
                cache.copy_(content)
            run(tensors)
            return [
                *(tensors.held[each] for each in node.outputs),
                *(each.flatten(1).clone() for each in caches),
            ]

        def run_chosen(tensors: Tensors) -> None:
            run_node(node, runner.kernels, tensors)

        def run_reference(tensors: Tensors) -> None:
            for member in _members(node):
                run_node(member, runner.reference, tensors)

        results, expected = results_of(run_chosen), results_of(run_reference)
        for _ in range(self._repeats - 1):
            if not all(map(have_same_bits, results_of(run_chosen), results)):
                return f"on {rows} rows its result changes from run to run"
        if isinstance(node, Route | RouteByToken):
            # The experts' numbers would hide an error in their much smaller weights.
            results = list(results[0].chunk(2, dim=1))
            expected = list(expected[0].chunk(2, dim=1))
        if isinstance(node, SelectEntries):
            # A near tie may fall either way, which changes one member of a list but shifts many.
            results[0], expected[0] = (
                _members_of(each[0], self._capacity.positions) for each in (results, expected)
            )
        has_fp8_cache = any(cache.dtype == torch.float8_e4m3fn for cache in caches)
        has_fp8_matmul = any(
            runner.kernels.ours.matmuls.quantizes_to_fp8(kind, rows) for kind in self._kinds(node)
        )
        is_coarse = has_fp8_cache or has_fp8_matmul or isinstance(node, SelectEntries)
        tolerance = FP8_TOLERANCE if is_coarse else TOLERANCES[expected[0].dtype]
        for result, truth in zip(results, expected, strict=True):
            if not (error := worst_error(result, truth)) <= tolerance:
                return f"on {rows} rows it is off by {error:.2g} of the reference's result"
        return ""

    def _seconds_of(self, node: Node, rows: int) -> float:
        queue = self.runner.queue
        self._random_caches(node)
        tensors = self._activations(node, self._begin_step(node, self._spans(node, rows)))
        if isinstance(node, MixExperts):
            # Real tokens spread over all experts.
            chosen = node.routes.width // 2
            numbers = torch.arange(rows * chosen, device=self._device).view(rows, chosen)
            tensors[node.routes][:, :chosen] = numbers % node.experts.count
        with queue.recording(Arena(self._device)) as launches:
            run_node(node, self.runner.kernels, tensors)
        launches()
        queue.mark()()
        began = time.perf_counter()
        for _ in range(TIMED_RUNS):
            launches()
        queue.mark()()
        return (time.perf_counter() - began) / TIMED_RUNS

    def _begin_step(self, node: Node, spans: Spans) -> int:
        """Gives the step's rows."""
        inputs, rows = self.runner.inputs, 0
        for slot, (start, count) in enumerate(spans):
            inputs.spans[slot] = torch.tensor([slot, start, count])
            inputs.named[StepInput.POSITIONS][rows : rows + count, 0] = torch.arange(start, start + count)
            # Only a two-way op reads these.
            for name, reach in ((StepInput.AHEAD, count), (StepInput.WINDOW_AHEAD, 7)):
                inputs.named[name][rows : rows + count, 0] = torch.arange(count).flip(0).clamp(max=reach)
            inputs.named[StepInput.WINDOW_BEHIND][rows : rows + count] = 9
            rows += count
        ids = torch.arange(rows) * 7919
        if isinstance(node, Embed):
            ids = ids % (node.table.outputs + 1) + node.first
        elif isinstance(node, RouteByToken):
            ids %= node.table.size // node.routing.chosen
        inputs.named[StepInput.TOKEN_IDS][:rows, 0] = ids
        logits_rows = min(rows, self._capacity.rows(Rows.LOGITS))
        shift = node.shift if isinstance(node, SelectRows) else 0
        inputs.named[StepInput.LOGITS_INDICES][:logits_rows, 0] = torch.arange(logits_rows) * 5 % rows - shift
        self.runner.device_inputs.send(rows, logits_rows)
        self.runner.reference.begin_step(rows, logits_rows)
        return rows

    def _activations(self, node: Node, rows: int) -> Tensors:
        tensors = {}
        for tensor in (value.tensor for value in node.inputs):
            # In 16 bits two of a router's logits could tie.
            dtype = torch.float32 if tensor.float32 or isinstance(node, Route) else self._store.dtype
            tensors[tensor] = self._random(rows, tensor.width, dtype=dtype)
        if isinstance(node, Adapt | MixExperts) and node.slots:
            plant_adapter(node, self._store, self._seeded)
            tensors[node.slots.tensor][:, 0] = torch.arange(rows, device=self._device) % 3 != 1
        if isinstance(node, MixExperts):
            tensors[node.routes.tensor] = self._routes(rows, node.routes.width // 2, node.experts)
        elif isinstance(node, NormRuns):
            tensors[node.squares.tensor].abs_().add_(node.run)
        elif isinstance(node, AttendSparse) and node.selected:
            # Every second entry is listed, and those that a token does not have yet are passed over.
            tensors[node.selected.tensor][:] = 2 * torch.arange(node.selected.width, device=self._device)
        return Tensors(tensors)

    def _random_caches(self, node: Node) -> list[Tensor]:
        """Only the layer under test has a cache of any size."""
        caches = {spec: self._random_cache(spec) for spec in node.caches}
        self.runner.reference.caches.update(caches)
        return list(caches.values())

    def _random_cache(self, spec: CacheSpec) -> Tensor:
        if isinstance(spec, LayerState):
            return self._random(DECODING + 1, *spec.shape, dtype=torch.float32)
        if isinstance(spec, EntryCache):
            entries = (self._long_blocks + CROWD) * spec.entries_in(BLOCK_SIZE)
            return self._random(entries, spec.width, dtype=self._store.dtype).to(
                spec.kept_as(self._store.dtype)
            )
        values = self._random(
            (self._long_blocks + CROWD) * BLOCK_SIZE, spec.heads, spec.width, dtype=self._store.dtype
        )
        if spec.code_bits:
            return integer_cache.quantize(spec, *values.split([spec.key_dim, spec.value_dim], dim=2))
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
                return field.start, field.width, field.tensor.width, field.tensor.float32
            case (Value(), *_):
                # These are the parts of a concatenation, and each one's width chooses its tile.
                return frozenset(map(self._essence, field))
            case TensorSpec() | tuple():
                # Outputs, scratch and members all follow from the other fields.
                return None
            case Matrix():
                return frozenset(submatrix.kind for submatrix in self._store.submatrices[field])
            case Experts():
                kinds = frozenset(
                    group.first.kind for groups in self._store.experts(field) for group in groups
                )
                return kinds, field.is_gated, field.activation, len(field.biases), field.site is None
            case Routing():
                return replace(field, factors=None), field.factors is None
            case Vector():
                return field.size
            case LayerCache() | EntryCache() | LayerState():
                return tuple(vars(field).values())
            case Rotary():
                return field.width, field.adjacent, field.limit, field.axes is None
            case AdapterSite() | GivenRows() | Counting():
                return type(field).__name__
            case Scoring():
                return (
                    field.cap,
                    field.alibi is None,
                    field.sinks is None,
                    field.chunked,
                    field.ahead,
                    field.behind,
                )
        return field
