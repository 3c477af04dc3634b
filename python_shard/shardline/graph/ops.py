"""What a model computes with. Each method makes one node of `nodes.py`, which says what the op does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

from torch import Tensor

from shardline.graph import nodes
from shardline.graph.attributes import Activation, Experts, Rotary, Routing, Scoring
from shardline.graph.cache import LayerCache, LayerState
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

    def rms_norm(self, x: Value, weight: Vector, epsilon: float) -> Value:
        return self._emit(nodes.RmsNorm(out=_like(x), x=x, weight=weight, epsilon=epsilon))

    def layer_norm(self, x: Value, weight: Vector, bias: Vector, epsilon: float) -> Value:
        return self._emit(nodes.LayerNorm(out=_like(x), x=x, weight=weight, bias=bias, epsilon=epsilon))

    def activate(self, x: Value, function: Activation, times: Value | None = None) -> Value:
        return self._emit(nodes.Activate(out=_like(times or x), x=x, function=function, times=times))

    def rotate(self, x: Value, rotary: Rotary, head_dim: int, first: int = 0) -> Value:
        return self._emit(nodes.Rotate(out=_like(x), x=x, rotary=rotary, head_dim=head_dim, first=first))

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

    def convolve(self, x: Value, taps: Vector, state: LayerState) -> Value:
        return self._emit(nodes.Convolve(out=_like(x), x=x, taps=taps, state=state))

    def recur(
        self, qkv: Value, gates: Value, rates: Vector, offsets: Vector, state: LayerState, heads: HeadShare
    ) -> Value:
        value_heads, _, value_dim = state.shape
        out = TensorSpec(Rows.TOKENS, value_heads * value_dim)
        return self._emit(
            nodes.Recur(out=out, qkv=qkv, gates=gates, rates=rates, offsets=offsets, state=state, heads=heads)
        )

    def route(self, logits: Value, routing: Routing, bias: Vector | None) -> Value:
        out = TensorSpec(logits.rows, 2 * routing.chosen, float32=True)
        return self._emit(nodes.Route(out=out, logits=logits, routing=routing, bias=bias))

    def experts(self, x: Value, routes: Value, experts: Experts) -> Value:
        inner = experts.downs[0].inputs
        scratch = ExpertScratch(_like(x), TensorSpec(x.rows, 2 * inner), TensorSpec(x.rows, inner), _like(x))
        return self._emit(
            nodes.MixExperts(out=_like(x), x=x, routes=routes, experts=experts, scratch=scratch)
        )

    def select_rows(self, x: Value, indexes: StepInput = StepInput.LOGITS_INDICES) -> Value:
        out = TensorSpec(indexes.rows, x.width, x.tensor.float32)
        return self._emit(nodes.SelectRows(out=out, x=x, indexes=indexes))

    def all_reduce(self, x: Value) -> Value:
        return x if self._ranks == 1 else self._emit(nodes.AllReduce(out=_like(x), x=x))

    def all_gather(self, x: Value, local: range, width: int) -> Value:
        if self._ranks == 1:
            return x
        return self._emit(nodes.AllGather(out=TensorSpec(x.rows, width, x.tensor.float32), x=x, local=local))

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
