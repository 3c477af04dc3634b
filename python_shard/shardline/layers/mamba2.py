"""Mamba-2, a selective state space layer that stands in for attention and keeps a state of fixed size."""

from dataclasses import dataclass

import torch

from shardline.graph.cache import LayerState
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAs
from shardline.layers.norm import ShardedRmsNorm
from shardline.weights.checkpoint import Checkpoint, OutputShard
from shardline.weights.sharding import columns_of
from shardline.weights.sources.stored import shifted


@dataclass(frozen=True)
class MambaShape:
    hidden: int
    heads: int
    head_dim: int
    # The heads of a group share their B and C, and are normed together.
    groups: int
    state_dim: int
    taps: int
    has_conv_bias: bool
    stored_as: StoredAs
    # A time step is held between these.
    limits: tuple[float, float]
    epsilon: float


class Mamba2:
    """Gives this rank's partial sum. A rank has whole heads, and the groups that they use."""

    def __init__(self, checkpoint: Checkpoint, at: str, shape: MambaShape) -> None:
        self._limits = shape.limits
        self._heads = heads = checkpoint.plan.heads(shape.heads, shape.groups, "recurrent heads")
        inner, keys = shape.heads * shape.head_dim, shape.groups * shape.state_dim
        local = columns_of(heads.queries, shape.head_dim)
        # The convolution's channels are stored as x, B and C, and the scan takes C, B and x.
        channels = [columns_of(heads.key_values, shape.state_dim, first) for first in (inner + keys, inner)]
        channels.append(local)
        convolved = [OutputShard(f"{at}.conv1d", inner + 2 * keys, some) for some in channels]
        # The projection's outputs are stored as the gate z, those channels, and each head's time step.
        outputs = [
            local,
            *(shifted(some, inner) for some in channels),
            shifted(heads.queries, 2 * inner + 2 * keys),
        ]
        projected = [
            OutputShard(f"{at}.in_proj", 2 * inner + 2 * keys + shape.heads, some) for some in outputs
        ]
        self._inputs = ColumnParallelLinear(checkpoint, projected, shape.hidden, shape.stored_as)
        self._widths = [len(local), sum(map(len, channels)), len(heads.queries)]
        self._taps = checkpoint.taps(convolved, shape.taps)
        self._conv_bias = checkpoint.vector(convolved, "bias") if shape.has_conv_bias else None
        by_head = [OutputShard(at, shape.heads, heads.queries)]
        rates = checkpoint.vector(by_head, "A_log", torch.exp)
        self._learnt = (rates, checkpoint.vector(by_head, "dt_bias"), checkpoint.vector(by_head, "D"))
        is_cut = checkpoint.plan.cuts_groups(shape.heads, heads.group)
        weight = OutputShard(f"{at}.norm", inner, local)
        self._norm = ShardedRmsNorm(checkpoint, weight, inner // shape.groups, shape.epsilon, is_cut)
        self._output = RowParallelLinear(
            checkpoint, f"{at}.out_proj", inner, local, shape.hidden, shape.stored_as
        )
        self._conv_state = LayerState((shape.taps - 1, self._widths[1]))
        self._state = LayerState((len(heads.queries), shape.state_dim, shape.head_dim))

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[tokens, hidden]`, and gives the same shape. All heads below are the local ones."""
        z, channels, steps = ops.columns(self._inputs(ops, x), self._widths)
        channels = ops.convolve(channels, self._taps, self._conv_state, self._conv_bias)
        # This and z are [tokens, heads * head_dim].
        scanned = ops.scan(channels, steps, self._learnt, self._limits, self._state, self._heads)
        return self._output(ops, self._norm(ops, ops.activate(z, "silu", scanned)))
