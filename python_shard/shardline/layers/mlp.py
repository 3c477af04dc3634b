"""The feed-forward half of a block."""

from collections.abc import Sequence

from shardline.layers.linear import SplitInputs, SplitOutputs, Storage
from shardline.ops.interface import Activation, Ops, Rows
from shardline.weights.checkpoint import Checkpoint, Part


class Mlp:
    """`down(activation(up(x)))`, or with two `ups`, `down(activation(gate(x)) * up(x))`."""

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
        self.up = SplitOutputs(checkpoint, [Part(module, inner, ours) for module in ups], hidden, storage)
        self.down = SplitInputs(checkpoint, down, inner, ours, hidden, storage)
        self.activation: Activation = activation

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        first, *factor = self.up(ops, x)
        return self.down(ops, ops.activate(first, self.activation, *factor))
