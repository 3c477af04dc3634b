"""Gated DeltaNet, a linear attention that stands in for softmax attention and keeps a state of fixed size."""

from dataclasses import dataclass

import torch

from shardline.graph.attributes import Activation
from shardline.graph.cache import LayerState
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAs
from shardline.layers.norm import RmsNorm
from shardline.weights.checkpoint import Checkpoint, OutputShard, Role
from shardline.weights.sharding import HeadShare, columns_of


@dataclass(frozen=True)
class DeltaShape:
    hidden: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    # Qwen3-Next stores q, k, v and z in one module, key head by key head, and b and a in another.
    is_fused: bool = False
    output_gate: Activation = "silu"


class DeltaNet:
    """Gives this rank's partial sum. A rank has whole value heads, and the key heads that they use."""

    def __init__(self, checkpoint: Checkpoint, at: str, shape: DeltaShape, epsilon: float) -> None:
        self.heads = heads = checkpoint.plan.heads(shape.value_heads, shape.key_heads, "recurrent heads")
        keys = shape.key_heads * shape.key_dim
        values = shape.value_heads * shape.value_dim
        local = columns_of(heads.queries, shape.value_dim)
        channels = [columns_of(heads.key_values, shape.key_dim, first) for first in (0, keys)]
        channels.append(columns_of(heads.queries, shape.value_dim, 2 * keys))

        def qkv_shards(module: str) -> list[OutputShard]:
            return [OutputShard(f"{at}.{module}", 2 * keys + values, some) for some in channels]

        def by_head(module: str) -> OutputShard:
            return OutputShard(module, shape.value_heads, heads.queries)

        inputs = [*qkv_shards("in_proj_qkv"), OutputShard(f"{at}.in_proj_z", values, local)]
        gates = [by_head(f"{at}.in_proj_{name}") for name in "ba"]
        if shape.is_fused:
            inputs, gates = _fused_shards(at, shape, heads)
        self.output_gate = shape.output_gate
        self.inputs = ColumnParallelLinear(checkpoint, inputs, shape.hidden, StoredAs())
        self._widths = [sum(map(len, channels)), len(local)]
        self.gates = checkpoint.matrix(gates, shape.hidden, range(shape.hidden), role=Role.GATE)
        self.taps = checkpoint.taps(qkv_shards("conv1d"), shape.taps)
        self.rates = checkpoint.vector([by_head(at)], "A_log", torch.exp)
        self.offsets = checkpoint.vector([by_head(at)], "dt_bias")
        self.norm = RmsNorm(checkpoint, f"{at}.norm", shape.value_dim, epsilon)
        self.output = RowParallelLinear(checkpoint, f"{at}.out_proj", values, local, shape.hidden, StoredAs())
        self.conv_state = LayerState((shape.taps - 1, self._widths[0]))
        self.state = LayerState((len(heads.queries), shape.key_dim, shape.value_dim))

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[tokens, hidden]`, and gives the same shape. All heads below are the local ones."""
        # qkv is [tokens, 2 * key heads * key_dim + value heads * value_dim].
        qkv, z = ops.columns(self.inputs(ops, x), self._widths)
        qkv = ops.convolve(qkv, self.taps, self.conv_state)
        gates = ops.linear(x, self.gates, None)  # [tokens, 2 * value heads]
        # This and z are [tokens, value heads * value_dim].
        mixed = ops.recur(qkv, gates, self.rates, self.offsets, self.state, self.heads)
        return self.output(ops, ops.activate(z, self.output_gate, self.norm(ops, mixed)))


def _fused_shards(
    at: str, shape: DeltaShape, heads: HeadShare
) -> tuple[list[OutputShard], list[OutputShard]]:
    """Gives the rows of the local q, k, v and z, and those of b and a."""
    group, key_dim, value_dim = heads.group, shape.key_dim, shape.value_dim
    stride = 2 * key_dim + 2 * group * value_dim
    # For each local key head, these are its local value heads, counted within it.
    members = {
        key: range(max(heads.queries.start - key * group, 0), min(heads.queries.stop - key * group, group))
        for key in heads.key_values
    }
    rows = [columns_of(range(1), key_dim, key * stride + first) for first in (0, key_dim) for key in members]
    for first in (2 * key_dim, 2 * key_dim + group * value_dim):
        rows += (columns_of(own, value_dim, key * stride + first) for key, own in members.items())
    gate_rows = [
        columns_of(own, 1, (2 * key + half) * group) for half in (0, 1) for key, own in members.items()
    ]
    return (
        [OutputShard(f"{at}.in_proj_qkvz", shape.key_heads * stride, some) for some in rows],
        [OutputShard(f"{at}.in_proj_ba", 2 * shape.value_heads, some) for some in gate_rows],
    )
