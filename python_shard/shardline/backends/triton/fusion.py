"""The fusion pass, which saves kernel launches and trips through the card's memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from shardline.graph.attributes import Rotary, Scoring
from shardline.graph.cache import LayerCache
from shardline.graph.execution import HostNode
from shardline.graph.graph import Graph
from shardline.graph.nodes import (
    Add,
    AllReduce,
    Attend,
    Fused,
    LayerNorm,
    LinearByHead,
    Node,
    RmsNorm,
    Rotate,
    TensorSpec,
    Value,
)
from shardline.weights.handles import Matrix, Vector
from shardline.weights.sharding import HeadShare


@dataclass(frozen=True, eq=False, kw_only=True)
class AddAndNorm(Fused):
    """The residual add and the norm after it. `total` is `a + b`. With a `bias`, the norm is a layer norm."""

    total: TensorSpec
    a: Value
    b: Value
    weight: Vector
    bias: Vector | None
    epsilon: float


@dataclass(frozen=True, eq=False, kw_only=True)
class RotateAndAttend(Fused):
    """Attention whose write to the KV cache also applies RoPE to `q` and `k`."""

    q: Value
    k: Value
    v: Value
    rotary: Rotary
    cache: LayerCache
    heads: HeadShare
    scoring: Scoring


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentAttend(Fused):
    """MLA with the matrices on both of its sides, so that a prompt's keys and values can be expanded."""

    q: Value
    k: Value
    latent: Value
    keys: Matrix
    values: Matrix
    cache: LayerCache
    heads: HeadShare
    scoring: Scoring


@dataclass(frozen=True, eq=False, kw_only=True)
class AllReduceInPlace(Fused):
    """An all-reduce that overwrites `x`, which nothing else reads."""

    x: Value


def fuse(graph: Graph, may_fuse: Callable[[Node], bool]) -> Graph:
    """`may_fuse` is false for a node whose op has stepped down."""

    def fuse_entry_point(nodes: Sequence[Node]) -> list[Node]:
        producers = {node.out: node for node in nodes}
        # Each node that is left, with what stands in its place.
        kept = {node: node for node in nodes}
        for previous, node in pairwise(nodes):
            fused = (
                _add_and_norm(previous, node)
                or _rotate_and_attend(node, producers, graph)
                or _latent_attend(previous, node, producers, graph)
                or (_all_reduce_in_place(previous, node, graph) if may_fuse(previous) else None)
            )
            if fused and all(map(may_fuse, fused.members)):
                for member in fused.members[:-1]:
                    del kept[member]
                kept[node] = fused
        return list(kept.values())

    return graph.fused(fuse_entry_point)


def _add_and_norm(add: Node, norm: Node) -> Fused | None:
    """The two must be neighbours, so that nothing reads the sum before the norm has made it."""
    if not (isinstance(add, Add) and isinstance(norm, RmsNorm | LayerNorm) and norm.x == add.out.whole):
        return None
    return AddAndNorm(
        out=norm.out,
        members=(add, norm),
        total=add.out,
        a=add.a,
        b=add.b,
        weight=norm.weight,
        bias=norm.bias if isinstance(norm, LayerNorm) else None,
        epsilon=norm.epsilon,
    )


def _rotate_and_attend(attend: Node, producers: dict[TensorSpec, Node], graph: Graph) -> Fused | None:
    if not isinstance(attend, Attend) or attend.cache.latent or attend.k is None or attend.v is None:
        return None
    # The write to an integer cache has a kernel of its own, which does not rotate.
    if attend.cache.code_bits:
        return None

    def rotation_of(value: Value) -> Rotate | None:
        """The node that rotated whole heads for this reader alone."""
        node = producers.get(value.tensor)
        if isinstance(node, Rotate) and value == node.out.whole and graph.read_counts[node.out] == 1:
            is_plain = not (node.first or node.shift or node.backwards)
            return node if is_plain and node.head_dim == attend.cache.key_dim else None
        return None

    rotate_q, rotate_k = rotation_of(attend.q), rotation_of(attend.k)
    if not (rotate_q and rotate_k and rotate_q.rotary is rotate_k.rotary):
        return None
    return RotateAndAttend(
        out=attend.out,
        members=(rotate_q, rotate_k, attend),
        q=rotate_q.x,
        k=rotate_k.x,
        v=attend.v,
        rotary=rotate_q.rotary,
        cache=attend.cache,
        heads=attend.heads,
        scoring=attend.scoring,
    )


def _latent_attend(
    attend: Node, values: Node, producers: dict[TensorSpec, Node], graph: Graph
) -> Fused | None:
    if not (isinstance(attend, Attend) and isinstance(values, LinearByHead) and attend.k and attend.v):
        return None
    keys = producers.get(attend.q.tensor)
    if not (isinstance(keys, LinearByHead) and attend.q == keys.out.whole and values.x == attend.out.whole):
        return None
    is_private = graph.read_counts[keys.out] == graph.read_counts[attend.out] == 1
    # A quantized cache rounds a chunk's own keys too, which the expanded form would not.
    is_plain = attend.cache.dtype is None and attend.scoring == Scoring(attend.scoring.scale)
    if not (attend.cache.latent and is_private and is_plain and not attend.cache.group.window):
        return None
    return LatentAttend(
        out=values.out,
        members=(keys, attend, values),
        q=keys.x,
        k=attend.k,
        latent=attend.v,
        keys=keys.matrix,
        values=values.matrix,
        cache=attend.cache,
        heads=attend.heads,
        scoring=attend.scoring,
    )


def _all_reduce_in_place(producer: Node, node: Node, graph: Graph) -> Fused | None:
    """A host node's result crosses into the next segment in a shared buffer, which must stay its own."""
    if not isinstance(node, AllReduce) or isinstance(producer, HostNode):
        return None
    if node.x != producer.out.whole or graph.read_counts[producer.out] != 1:
        return None
    return AllReduceInPlace(out=node.out, members=(node,), x=node.x)
