"""The MLP. Tensor parallelism splits its inner width."""

from collections.abc import Sequence

import torch

from shardline.graph.attributes import Activation
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAs
from shardline.weights.checkpoint import DOWN_BITS, Checkpoint, OutputShard
from shardline.weights.sources.stored import shifted


class Mlp:
    """`down(activation(up(x)))`, or with two `ups`, `down(activation(gate(x)) * up(x))`.

    A module that is named twice holds the outputs of both. The result needs an all-reduce.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        ups: Sequence[str],
        down: str,
        hidden: int,
        inner: int,
        activation: Activation,
        stored_as: StoredAs,
    ) -> None:
        local = checkpoint.plan.share(inner, "MLP columns")
        shards = [
            OutputShard(module, inner * ups.count(module), shifted(local, inner * ups[:index].count(module)))
            for index, module in enumerate(ups)
        ]
        self.up = ColumnParallelLinear(checkpoint, shards, hidden, stored_as)
        self.is_gated = len(ups) == 2
        self.widths = [len(local)] * len(ups)
        self.down = RowParallelLinear(checkpoint, down, inner, local, hidden, stored_as, int4_bits=DOWN_BITS)
        self.activation: Activation = activation
        # AWQ cannot fold its scales through a GELU, and stores them as a divisor instead.
        scaled = f"{down.rpartition('.')[0]}.act"
        self.factors = None
        if checkpoint.has(f"{scaled}.scales"):
            self.factors = checkpoint.vector([OutputShard(scaled, inner, local)], "scales", torch.reciprocal)

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[rows, hidden]`, and gives this rank's partial sum in the same shape."""
        projected = ops.columns(self.up(ops, x), self.widths)  # Each is [rows, local inner width].
        if self.is_gated:
            gate, up = projected
            inner = ops.activate(gate, self.activation, up)
        else:
            inner = ops.activate(projected[0], self.activation, None)
        return self.down(ops, ops.scale(inner, 1.0, self.factors) if self.factors else inner)
