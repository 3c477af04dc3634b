"""The feed-forward half of a block."""

from collections.abc import Sequence

import torch

from shardline.layers.linear import SplitInputs, SplitOutputs, Storage
from shardline.ops.interface import Activation, Ops, Rows
from shardline.weights.checkpoint import Checkpoint, Part
from shardline.weights.stored import shifted


class Mlp:
    """`down(activation(up(x)))`, or with two `ups`, `down(activation(gate(x)) * up(x))`.

    A module that is named twice holds the outputs of both. The ranks' results must be summed.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        ups: Sequence[str],
        down: str,
        hidden: int,
        inner: int,
        activation: Activation,
        storage: Storage,
    ) -> None:
        ours = checkpoint.plan.share(inner, "MLP columns")
        parts = [
            Part(module, inner * ups.count(module), shifted(ours, inner * ups[:index].count(module)))
            for index, module in enumerate(ups)
        ]
        self.up, self.widths = SplitOutputs(checkpoint, parts, hidden, storage), [len(ours)] * len(ups)
        self.down = SplitInputs(checkpoint, down, inner, ours, hidden, storage)
        self.activation: Activation = activation
        # AWQ cannot fold its scales through a GELU, and stores them as a divisor instead.
        scaled = f"{down.rpartition('.')[0]}.act"
        self.factors = None
        if checkpoint.has(f"{scaled}.scales"):
            self.factors = checkpoint.vector([Part(scaled, inner, ours)], "scales", torch.reciprocal)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        first, *factor = ops.columns(self.up(ops, x), self.widths)
        inner = ops.activate(first, self.activation, *factor)
        return self.down(ops, ops.scale(inner, 1.0, self.factors) if self.factors else inner)
