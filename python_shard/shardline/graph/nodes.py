"""One frozen dataclass for each op.

Activations are `[rows, width]`, with heads side by side. A node reads its `Value` fields and writes its
`TensorSpec` fields, and each tensor is written once. So a pass replaces a node by making another with the
same `out`, and no reader has to change. No op changes its inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

from shardline.graph.attributes import Activation, Experts, Rotary, Routing, Scoring
from shardline.graph.cache import CacheSpec, LayerCache, LayerState
from shardline.graph.inputs import Rows, StepInput
from shardline.weights.handles import Matrix, Vector
from shardline.weights.sharding import HeadShare

Field = TypeVar("Field")


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """A `[rows, width]` tensor that one node writes."""

    rows: Rows
    width: int
    # Whether it stays float32 on a back end whose activations have 16 bits, as a router's logits do.
    float32: bool = False

    @property
    def whole(self) -> "Value":
        return Value(self, 0, self.width)


@dataclass(frozen=True)
class Value:
    """The columns `[start, start + width)` of a tensor. It holds no numbers, so a stray torch call raises."""

    tensor: TensorSpec
    start: int
    width: int

    @property
    def rows(self) -> Rows:
        return self.tensor.rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    # The op's name in `/status`. It is empty for a node that no kernel computes.
    op: ClassVar[str] = ""

    out: TensorSpec

    @property
    def inputs(self) -> list[Value]:
        return self.fields_of_type(Value)

    @property
    def outputs(self) -> list[TensorSpec]:
        return self.fields_of_type(TensorSpec)

    @property
    def temporaries(self) -> Sequence[TensorSpec]:
        """The tensors that the node needs only while it runs."""
        return ()

    @property
    def matrices(self) -> list[Matrix]:
        return self.fields_of_type(Matrix)

    @property
    def vectors(self) -> list[Vector]:
        return self.fields_of_type(Vector)

    @property
    def caches(self) -> list[CacheSpec]:
        return [*self.fields_of_type(LayerCache), *self.fields_of_type(LayerState)]

    def fields_of_type(self, wanted: type[Field]) -> list[Field]:
        return [value for value in vars(self).values() if isinstance(value, wanted)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Embed(Node):
    """Looks up a row for each index. `table` holds the rows from `first` on, and any other gives zeros."""

    op = "embed"
    indexes: StepInput
    table: Matrix
    first: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Node):
    """The matmul `x @ matrix.T + bias`, where `matrix` is `[outputs, inputs]`, dense or quantized."""

    op = "linear"
    x: Value
    matrix: Matrix
    bias: Vector | None


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearByHead(Node):
    """Multiplies each head's first columns by that head's matrix. Any further columns follow unchanged."""

    op = "linear_by_head"
    x: Value
    matrix: Matrix


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Node):
    op = "add"
    a: Value
    b: Value


@dataclass(frozen=True, eq=False, kw_only=True)
class Scale(Node):
    """`x * number * factors`, where `factors` is `[width]`."""

    op = "scale"
    x: Value
    number: float
    factors: Vector | None


@dataclass(frozen=True, eq=False, kw_only=True)
class RmsNorm(Node):
    """Normalizes each run of columns that is as wide as the weight: the whole row, or each head."""

    op = "rms_norm"
    x: Value
    weight: Vector
    epsilon: float


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerNorm(Node):
    op = "layer_norm"
    x: Value
    weight: Vector
    bias: Vector
    epsilon: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Activate(Node):
    """`function(x) * times`. An `x` of one column is broadcast over those of `times`."""

    op = "activate"
    x: Value
    function: Activation
    times: Value | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Rotate(Node):
    """RoPE on `[tokens, heads * head_dim]`. It turns `rotary.width` dimensions of a head, from `first` on."""

    op = "rotate"
    x: Value
    rotary: Rotary
    head_dim: int
    first: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Attend(Node):
    """Paged attention: writes `k` and `v` to the KV cache, then attends causally within each sequence.

    `q` is `[tokens, heads * key_dim]`, and the result `[tokens, heads * value_dim]`. For a latent cache
    (MLA), `v` is the latent and `k` the rotary part that follows it. Both are `None` where an earlier layer
    has filled the cache.
    """

    op = "attend"
    q: Value
    k: Value | None
    v: Value | None
    cache: LayerCache
    heads: HeadShare
    scoring: Scoring

    @property
    def vectors(self) -> list[Vector]:
        return [self.scoring.sinks] if self.scoring.sinks else []


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolve(Node):
    """A causal depthwise convolution, then SiLU. `taps` is `[taps, width]`, the oldest first.

    The state is the `[taps - 1, width]` rows before this step's. At position 0 it counts as zeros.
    """

    op = "convolve"
    x: Value
    taps: Vector
    state: LayerState


@dataclass(frozen=True, eq=False, kw_only=True)
class Recur(Node):
    """The gated delta rule, over a state S of `[value heads, key_dim, value_dim]` that starts as zeros.

    `heads` has the value heads as its queries. `gates` is `[tokens, 2 * value heads]`: each head's b, then
    each head's a. With q and k at unit length, a token decays S by `exp(-rate * softplus(a + offset))`, adds
    `sigmoid(b) * k (v - k S)` to it, and gives `q S / sqrt(key_dim)`.
    """

    op = "recur"
    qkv: Value
    gates: Value
    rates: Vector
    offsets: Vector
    state: LayerState
    heads: HeadShare


@dataclass(frozen=True, eq=False, kw_only=True)
class Route(Node):
    """From `[rows, experts]` logits to `[rows, 2 * chosen]`: the experts' numbers, then their weights."""

    op = "route"
    logits: Value
    routing: Routing
    # It sways the choice, and not the weights.
    bias: Vector | None

    @property
    def vectors(self) -> list[Vector]:
        return [each for each in (self.bias, self.routing.factors) if each]


class ExpertScratch(NamedTuple):
    """The tensors that one expert works in. At worst, every row has chosen it."""

    x: TensorSpec
    gate_and_up: TensorSpec
    inner: TensorSpec
    result: TensorSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class MixExperts(Node):
    """The weighted sum over those of each row's chosen experts that this rank holds."""

    op = "experts"
    x: Value
    routes: Value
    experts: Experts
    scratch: ExpertScratch

    @property
    def temporaries(self) -> Sequence[TensorSpec]:
        return self.scratch

    @property
    def matrices(self) -> list[Matrix]:
        pairs = zip(self.experts.gates_and_ups, self.experts.downs, strict=True)
        return [matrix for pair in pairs for matrix in pair]

    @property
    def vectors(self) -> list[Vector]:
        return list(self.experts.biases.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectRows(Node):
    """`x[indexes]`."""

    op = "pick"
    x: Value
    indexes: StepInput


@dataclass(frozen=True, eq=False, kw_only=True)
class AllReduce(Node):
    """Sums `x` over the tensor parallel ranks."""

    x: Value


@dataclass(frozen=True, eq=False, kw_only=True)
class AllGather(Node):
    """Lays the ranks' columns side by side. `x` is the columns `local` of the result."""

    x: Value
    local: range


@dataclass(frozen=True, eq=False, kw_only=True)
class External(Node):
    """Stands for a tensor that is computed outside the graph."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Fused(Node):
    """The base of the nodes that a back end's fusion pass makes."""

    # The nodes that it replaces, in their order.
    members: tuple[Node, ...]

    @property
    def caches(self) -> list[CacheSpec]:
        return [cache for member in self.members for cache in member.caches]
