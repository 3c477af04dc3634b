"""Norms. Every rank holds them whole."""

from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.weights.checkpoint import Checkpoint, Part


class RmsNorm:
    def __init__(
        self, checkpoint: Checkpoint, module: str, size: int, epsilon: float, offset: float = 0.0
    ) -> None:
        """The stored weight is the real one less `offset`."""
        self.weight = checkpoint.vector(
            [Part(module, size, range(size))], "weight", lambda weight: weight + offset
        )
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.rms_norm(x, self.weight, self.epsilon)


class LayerNorm:
    def __init__(
        self, checkpoint: Checkpoint, module: str, size: int, epsilon: float, learnt: bool = True
    ) -> None:
        whole = [Part(module, size, range(size))]
        self.weight = checkpoint.vector(whole, "weight") if learnt else checkpoint.constant(size, 1.0)
        self.bias = checkpoint.vector(whole, "bias") if learnt else checkpoint.constant(size, 0.0)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon)
