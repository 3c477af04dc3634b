"""What a model computes with. Each method makes one node of `nodes.py`, which says what the op does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

from torch import Tensor

from shardline.graph import nodes
from shardline.graph.attributes import (
    Activation,
    AdapterSite,
    Counting,
    Experts,
    GivenRows,
    Rotary,
    Routing,
    Scoring,
    Temperature,
)
from shardline.graph.cache import EntryCache, LayerCache, LayerState
from shardline.graph.inputs import Rows, StepInput
from shardline.graph.nodes import ExpertScratch, Node, TensorSpec, Value
from shardline.weights.handles import Matrix, Vector
from shardline.weights.sharding import HeadShare


class Ops(ABC):
    """The graph builder. `Tracer` collects the nodes, and `EagerOps` runs each as it is made."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks

    def embed(self, table: Matrix, first: int, indexes: StepInput = StepInput.TOKEN_IDS) -> Value:
        out = TensorSpec(indexes.rows, table.inputs)
        return self._emit(nodes.Embed(out=out, indexes=indexes, table=table, first=first))

    def look_up(self, table: GivenRows, first: int, width: int) -> Value:
        """Gives these columns of each token's given row."""
        out = TensorSpec(Rows.TOKENS, width)
        return self._emit(nodes.LookUp(out=out, indexes=StepInput.GIVEN_ROWS, table=table, first=first))

    def adapter_slots(self, slots: int) -> Value:
        out, table = TensorSpec(Rows.TOKENS, 1, float32=True), Counting(slots + 1)
        return self._emit(nodes.LookUp(out=out, indexes=StepInput.ADAPTER_SLOTS, table=table, first=0))

    def adapt(self, y: Value, x: Value | None, slots: Value, site: AdapterSite) -> Value:
        return self._emit(nodes.Adapt(out=_like(y), y=y, x=x, slots=slots, site=site))

    def clamp(self, x: Value, bounds: Vector) -> Value:
        return self._emit(nodes.Clamp(out=_like(x), x=x, bounds=bounds))

    def linear(self, x: Value, matrix: Matrix, bias: Vector | None) -> Value:
        out = TensorSpec(x.rows, matrix.outputs, float32=matrix.exact)
        return self._emit(nodes.Linear(out=out, x=x, matrix=matrix, bias=bias))

    def linear_by_head(self, x: Value, matrix: Matrix) -> Value:
        out = TensorSpec(x.rows, x.width - matrix.heads * matrix.inputs + matrix.outputs)
        return self._emit(nodes.LinearByHead(out=out, x=x, matrix=matrix))

    def columns(self, x: Value, widths: Sequence[int]) -> list[Value]:
        """Splits `x` into views, which takes no node and no copy."""
        starts = accumulate(widths, initial=x.start)
        return [Value(x.tensor, start, width) for start, width in zip(starts, widths, strict=False)]

    def add(self, a: Value, b: Value) -> Value:
        return self._emit(nodes.Add(out=_like(a), a=a, b=b))

    def scale(self, x: Value, number: float, factors: Vector | None = None) -> Value:
        return self._emit(nodes.Scale(out=_like(x), x=x, number=number, factors=factors))

    def multiply(self, factors: Value, x: Value) -> Value:
        """A single column of factors is broadcast."""
        return self.activate(factors, "identity", x)

    def scale_by_position(self, x: Value, temperature: Temperature) -> Value:
        return self._emit(nodes.ScaleByPosition(out=_like(x), x=x, temperature=temperature))

    def concatenate(self, parts: Sequence[Value]) -> Value:
        out = TensorSpec(parts[0].rows, sum(part.width for part in parts))
        return self._emit(nodes.Concatenate(out=out, parts=tuple(parts))) if len(parts) > 1 else parts[0]

    def dot_runs(self, a: Value, b: Value, run: int, first: int, runs: int) -> Value:
        return self._emit(nodes.DotRuns(out=TensorSpec(a.rows, runs, True), a=a, b=b, run=run, first=first))

    def norm_runs(
        self, x: Value, squares: Value, weight: Vector, run: int, first: int, epsilon: float
    ) -> Value:
        return self._emit(
            nodes.NormRuns(
                out=_like(x), x=x, squares=squares, weight=weight, run=run, first=first, epsilon=epsilon
            )
        )

    def mix_streams(self, x: Value, weights: Value | None, dim: int, streams: int) -> Value:
        """Gives so many streams."""
        return self._emit(
            nodes.MixStreams(out=TensorSpec(x.rows, streams * dim), x=x, weights=weights, dim=dim)
        )

    def stream_weights(
        self, logits: Value, scales: Vector, bases: Vector, streams: int, iterations: int, epsilon: float
    ) -> Value:
        node = nodes.StreamWeights(
            out=TensorSpec(logits.rows, logits.width, float32=True),
            logits=logits,
            scales=scales,
            bases=bases,
            streams=streams,
            iterations=iterations,
            epsilon=epsilon,
        )
        return self._emit(node)

    def rms_norm(self, x: Value, weight: Vector, epsilon: float) -> Value:
        return self._emit(nodes.RmsNorm(out=_like(x), x=x, weight=weight, epsilon=epsilon))

    def layer_norm(self, x: Value, weight: Vector, bias: Vector, epsilon: float) -> Value:
        return self._emit(nodes.LayerNorm(out=_like(x), x=x, weight=weight, bias=bias, epsilon=epsilon))

    def activate(self, x: Value, function: Activation, times: Value | None = None) -> Value:
        return self._emit(nodes.Activate(out=_like(times or x), x=x, function=function, times=times))

    def rotate(
        self, x: Value, rotary: Rotary, head_dim: int, first: int = 0, shift: int = 0, backwards: bool = False
    ) -> Value:
        node = nodes.Rotate(
            out=_like(x), x=x, rotary=rotary, head_dim=head_dim, first=first, shift=shift, backwards=backwards
        )
        return self._emit(node)

    def attend(
        self,
        q: Value,
        k: Value | None,
        v: Value | None,
        cache: LayerCache,
        heads: HeadShare,
        scoring: Scoring,
    ) -> Value:
        out = TensorSpec(Rows.TOKENS, len(heads.queries) * cache.value_dim)
        return self._emit(nodes.Attend(out=out, q=q, k=k, v=v, cache=cache, heads=heads, scoring=scoring))

    def pool(
        self, x: Value, earlier: EntryCache, ratio: int, halves: int = 1, biases: Vector | None = None
    ) -> Value:
        out = TensorSpec(Rows.TOKENS, x.width // halves // (2 if biases else 1))
        return self._emit(
            nodes.Pool(out=out, x=x, earlier=earlier, ratio=ratio, halves=halves, biases=biases)
        )

    def select_entries(
        self,
        q: Value,
        weights: Value | None,
        k: Value,
        cache: EntryCache,
        count: int,
        as_tokens: bool = False,
    ) -> Value:
        out = TensorSpec(Rows.TOKENS, (count + 1) * cache.ratio - 1 if as_tokens else count, float32=True)
        return self._emit(
            nodes.SelectEntries(
                out=out, q=q, weights=weights, k=k, cache=cache, count=count, as_tokens=as_tokens
            )
        )

    def attend_sparse(
        self,
        q: Value,
        writes: Sequence[tuple[Value, EntryCache]],
        selected: Value | None,
        heads: HeadShare,
        scoring: Scoring,
        latent_dim: int = 0,
    ) -> Value:
        """`writes` has the new rows of one cache or two.

        Without a `latent_dim`, values are as wide as keys.
        """
        (new, cache), (second_new, second_cache) = [*writes, (None, None)][:2]
        assert new and cache
        node = nodes.AttendSparse(
            out=TensorSpec(Rows.TOKENS, len(heads.queries) * latent_dim or q.width),
            q=q,
            new=new,
            cache=cache,
            selected=selected,
            second_new=second_new,
            second_cache=second_cache,
            heads=heads,
            scoring=scoring,
            latent=bool(latent_dim),
        )
        return self._emit(node)

    def convolve(
        self, x: Value, taps: Vector, state: LayerState, bias: Vector | None = None, is_activated: bool = True
    ) -> Value:
        return self._emit(
            nodes.Convolve(out=_like(x), x=x, taps=taps, state=state, bias=bias, is_activated=is_activated)
        )

    def recur(
        self, qkv: Value, gates: Value, rates: Vector, offsets: Vector, state: LayerState, heads: HeadShare
    ) -> Value:
        value_heads, _, value_dim = state.shape
        out = TensorSpec(Rows.TOKENS, value_heads * value_dim)
        return self._emit(
            nodes.Recur(out=out, qkv=qkv, gates=gates, rates=rates, offsets=offsets, state=state, heads=heads)
        )

    def scan(
        self,
        qkv: Value,
        gates: Value,
        learnt: tuple[Vector, Vector, Vector],
        limits: tuple[float, float],
        state: LayerState,
        heads: HeadShare,
    ) -> Value:
        """`learnt` has the rates, the offsets and the skips."""
        (rates, offsets, skips), (count, _, head_dim) = learnt, state.shape
        node = nodes.Scan(
            out=TensorSpec(Rows.TOKENS, count * head_dim),
            qkv=qkv,
            gates=gates,
            rates=rates,
            offsets=offsets,
            skips=skips,
            limits=limits,
            state=state,
            heads=heads,
        )
        return self._emit(node)

    def route_by_token(self, logits: Value, routing: Routing, table: Vector) -> Value:
        out = TensorSpec(Rows.TOKENS, 2 * routing.chosen, float32=True)
        return self._emit(nodes.RouteByToken(out=out, logits=logits, routing=routing, table=table))

    def route(self, logits: Value, routing: Routing, bias: Vector | None) -> Value:
        out = TensorSpec(logits.rows, 2 * routing.chosen, float32=True)
        return self._emit(nodes.Route(out=out, logits=logits, routing=routing, bias=bias))

    def experts(self, x: Value, routes: Value, experts: Experts) -> Value:
        projected, inner = experts.gates_and_ups[0].outputs, experts.downs[0].inputs
        scratch = ExpertScratch(_like(x), TensorSpec(x.rows, projected), TensorSpec(x.rows, inner), _like(x))
        return self._emit(
            nodes.MixExperts(out=_like(x), x=x, routes=routes, experts=experts, scratch=scratch)
        )

    def gate(self, projected: Value, experts: Experts) -> Value:
        """Takes the result of one expert's first matmul, and gives the input of its second."""
        activated, *times = self.columns(projected, [experts.downs[0].inputs] * (1 + experts.is_gated))
        return self.activate(activated, experts.activation, *times)

    def select_rows(self, x: Value, indexes: StepInput = StepInput.LOGITS_INDICES, shift: int = 0) -> Value:
        out = TensorSpec(indexes.rows, x.width, x.tensor.float32)
        return self._emit(nodes.SelectRows(out=out, x=x, indexes=indexes, shift=shift))

    def all_reduce(self, x: Value) -> Value:
        return x if self._ranks == 1 else self._emit(nodes.AllReduce(out=_like(x), x=x))

    def all_gather(self, x: Value, local: range, width: int) -> Value:
        if self._ranks == 1:
            return x
        return self._emit(nodes.AllGather(out=TensorSpec(x.rows, width, x.tensor.float32), x=x, local=local))

    def on_host(self, node: Node) -> Value:
        """Adds a `HostNode` that a layer defines."""
        return self._emit(node)

    @abstractmethod
    def _emit(self, node: Node) -> Value:
        """Takes a new node, and gives its result."""

    # The rest lets a model do some of its work in torch. Such a model runs eagerly, and is never replayed.

    @abstractmethod
    def from_torch(self, x: Tensor, rows: Rows = Rows.TOKENS) -> Value: ...

    @abstractmethod
    def to_torch(self, x: Value) -> Tensor: ...

    @abstractmethod
    def read_input(self, name: StepInput) -> Tensor:
        """Gives int64 `[rows]`."""

    @abstractmethod
    def read_vector(self, vector: Vector) -> Tensor:
        """Gives `[size]`, in the dtype of the activations."""


def _like(x: Value) -> TensorSpec:
    return TensorSpec(x.rows, x.width, x.tensor.float32)


class Model(Protocol):
    """Each method becomes an entry point of the graph."""

    def hidden(self, ops: Ops) -> Value:
        """Gives `[tokens, width]`, having computed all that later tokens depend on."""

    def logits(self, ops: Ops, hidden: Value) -> Value:
        """Gives `[logits rows, vocabulary]`."""
