"""One frozen dataclass for each op.

Activations are `[rows, width]`, with heads side by side. A node reads its `Value` fields and writes its
`TensorSpec` fields, and each tensor is written once. So a pass replaces a node by making another with the
same `out`, and no reader has to change. No op changes its inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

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
from shardline.graph.cache import CacheSpec, EntryCache, LayerCache, LayerState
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
        return [value for value in vars(self).values() if isinstance(value, CacheSpec)]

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
class LookUp(Node):
    """`table[indexes]`, from its column `first` on."""

    op = "look_up"
    indexes: StepInput
    table: GivenRows | Counting
    first: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Adapt(Node):
    """Changes `y`, the result of a matmul on `x`, as each row's LoRA adapter says. `slots` is `[rows, 1]`.

    Without `x`, `y` is the embeddings of the step's tokens. Without `y`, it is `blank` everywhere.
    """

    op = "adapt"
    y: Value | None
    x: Value | None
    slots: Value
    site: AdapterSite
    blank: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Clamp(Node):
    """Holds `x` between the two numbers of `bounds`."""

    op = "clamp"
    x: Value
    bounds: Vector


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
class ScaleByPosition(Node):
    """Multiplies each token's row by the temperature's factor at its position."""

    op = "scale_by_position"
    x: Value
    temperature: Temperature


@dataclass(frozen=True, eq=False, kw_only=True)
class Concatenate(Node):
    """Lays the parts side by side."""

    op = "concatenate"
    parts: tuple[Value, ...]

    @property
    def inputs(self) -> list[Value]:
        return list(self.parts)


@dataclass(frozen=True, eq=False, kw_only=True)
class DotRuns(Node):
    """Gives `[rows, runs]`: the sum of `a * b` over each run of so many columns.

    `a` and `b` are a wider row's columns from `first` on, so a run's sum may be partial, or zero.
    """

    op = "dot_runs"
    a: Value
    b: Value
    run: int
    first: int


@dataclass(frozen=True, eq=False, kw_only=True)
class NormRuns(Node):
    """An RMS norm of runs as in `DotRuns`, given their whole sums of `squares`. `weight` is `[width]`."""

    op = "norm_runs"
    x: Value
    squares: Value
    weight: Vector
    run: int
    first: int
    epsilon: float


@dataclass(frozen=True, eq=False, kw_only=True)
class MixStreams(Node):
    """Takes `[rows, n * dim]`, and gives `[rows, m * dim]`: sums of the n streams of hyper-connections.

    `weights` is `[rows, m * n]`. Without it, all weights are 1.
    """

    op = "mix_streams"
    x: Value
    weights: Value | None
    dim: int


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamWeights(Node):
    """The weights of manifold-constrained hyper-connections (mHC), from `logits * scales + bases`.

    The first n columns read the streams, and are `sigmoid + epsilon`. Any next n write to them, and are
    `2 * sigmoid`. The last n * n mix them. Those are `[source, target]` logits, which a softmax and
    Sinkhorn's iterations turn into `[target, source]` weights whose rows and columns sum to about 1.
    """

    op = "stream_weights"
    logits: Value
    scales: Vector
    bases: Vector
    streams: int
    iterations: int
    epsilon: float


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
    # The angles are those of so many positions earlier, or of position 0.
    shift: int = 0
    backwards: bool = False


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
class Pool(Node):
    """Gives `[tokens, dim]`: at the last of each `ratio` tokens their pooled entry, and elsewhere zeros.

    Without `biases`, that is the mean of `x`. With them, `x` is values and then gates, and each column is
    weighed by a softmax of its gates and biases, which are `[ratio, halves * dim]`. With two `halves`, the
    group before is pooled too: it gives its first `dim` columns, and this group its last. `earlier` keeps the
    latest rows of `x`.
    """

    op = "pool"
    x: Value
    earlier: EntryCache
    ratio: int
    halves: int
    biases: Vector | None


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectEntries(Node):
    """Sparse attention's indexer: writes `k` to the cache, and lists the `count` best complete entries.

    `q` is `[tokens, heads * cache.width]`. An entry's merit is the sum of `weights * relu(q . k)` over the
    heads, and of equals the earlier wins. The result has their numbers in order, and then -1. `as_tokens`
    lists their tokens' positions instead, and then those of the incomplete entry.
    """

    op = "select_entries"
    q: Value
    weights: Value | None
    k: Value
    cache: EntryCache
    count: int
    as_tokens: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class AttendSparse(Node):
    """Writes `new` to the cache, and attends to the `selected` entries, or else to all that are visible.

    The same softmax covers a second cache, if there is one. An entry is each KV head's key, and then each
    one's value. If it is `latent`, it is one key whose first dimensions are the value. Of the scoring, only
    the scale and the sinks count.
    """

    op = "attend_sparse"
    q: Value
    new: Value
    cache: EntryCache
    selected: Value | None
    second_new: Value | None
    second_cache: EntryCache | None
    heads: HeadShare
    scoring: Scoring
    latent: bool

    @property
    def vectors(self) -> list[Vector]:
        return [self.scoring.sinks] if self.scoring.sinks else []

    @property
    def writes(self) -> list[tuple[Value, EntryCache]]:
        second = [(self.second_new, self.second_cache)] if self.second_new and self.second_cache else []
        return [(self.new, self.cache), *second]


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolve(Node):
    """A causal depthwise convolution, then perhaps SiLU. `taps` is `[taps, width]`, the oldest first.

    The state is the `[taps - 1, width]` rows before this step's. At position 0 it counts as zeros.
    """

    op = "convolve"
    x: Value
    taps: Vector
    state: LayerState
    bias: Vector | None
    is_activated: bool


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
class Scan(Node):
    """Mamba-2's selective scan, in the terms of `Recur`: C is q, B is k, x is v, and a group is a key head.

    `gates` is `[tokens, heads]`, and the time step dt is `softplus(gate + offset)`, held to the `limits`. A
    token decays S by `exp(-rate * dt)`, adds `dt * k v` to it, and gives `q S + skip * v`.
    """

    op = "scan"
    qkv: Value
    gates: Value
    rates: Vector
    offsets: Vector
    skips: Vector
    limits: tuple[float, float]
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


@dataclass(frozen=True, eq=False, kw_only=True)
class RouteByToken(Node):
    """As `Route`, but the experts are each token's own, from a `[vocabulary, chosen]` table.

    An expert that is named again gets that weight too. The repeat becomes a number that no expert has.
    """

    op = "route_by_token"
    logits: Value
    routing: Routing
    table: Vector


class ExpertScratch(NamedTuple):
    """The tensors that one expert works in. At worst, every row has chosen it."""

    x: TensorSpec
    gate_and_up: TensorSpec
    inner: TensorSpec
    result: TensorSpec


class AdaptedScratch(NamedTuple):
    """What it needs besides under adapters: the rows' slots, and its matmuls' results before they change."""

    slots: TensorSpec
    gate_and_up: TensorSpec
    result: TensorSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class MixExperts(Node):
    """The weighted sum over those of each row's chosen experts that this rank holds."""

    op = "experts"
    x: Value
    routes: Value
    experts: Experts
    scratch: ExpertScratch
    # These two go with `experts.site`. The first is as in `Adapt`.
    slots: Value | None = None
    adapted: AdaptedScratch | None = None

    @property
    def temporaries(self) -> Sequence[TensorSpec]:
        return [*self.scratch, *(self.adapted or ())]

    @property
    def matrices(self) -> list[Matrix]:
        pairs = zip(self.experts.gates_and_ups, self.experts.downs, strict=True)
        return [matrix for pair in pairs for matrix in pair]

    @property
    def vectors(self) -> list[Vector]:
        return list(self.experts.biases.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectRows(Node):
    """`x[indexes + shift]`."""

    op = "pick"
    x: Value
    indexes: StepInput
    shift: int = 0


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
