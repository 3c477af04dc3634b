"""The MLP. Tensor parallelism splits its inner width."""

from collections.abc import Sequence

import torch

from shardline.graph.attributes import Activation
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAs
from shardline.weights.checkpoint import Checkpoint, Part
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
        parts = [
            Part(module, inner * ups.count(module), shifted(local, inner * ups[:index].count(module)))
            for index, module in enumerate(ups)
        ]
        self.up = ColumnParallelLinear(checkpoint, parts, hidden, stored_as)
        self.widths = [len(local)] * len(ups)
        self.down = RowParallelLinear(checkpoint, down, inner, local, hidden, stored_as)
        self.activation: Activation = activation
        # AWQ cannot fold its scales through a GELU, and stores them as a divisor instead.
        scaled = f"{down.rpartition('.')[0]}.act"
        self.factors = None
        if checkpoint.has(f"{scaled}.scales"):
            self.factors = checkpoint.vector([Part(scaled, inner, local)], "scales", torch.reciprocal)

    def __call__(self, ops: Ops, x: Value) -> Value:
        projected = ops.columns(self.up(ops, x), self.widths)
        up = projected[1] if len(projected) == 2 else None
        inner = ops.activate(projected[0], self.activation, up)  # [rows, local inner width]
        return self.down(ops, ops.scale(inner, 1.0, self.factors) if self.factors else inner)
