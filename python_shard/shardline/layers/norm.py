"""Norms. Every rank holds them whole."""

from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.weights.checkpoint import Checkpoint, OutputShard


class RmsNorm:
    def __init__(
        self, checkpoint: Checkpoint, module: str, size: int, epsilon: float, offset: float = 0.0
    ) -> None:
        """The stored weight is the real one less `offset`."""
        self.weight = checkpoint.vector(
            [OutputShard(module, size, range(size))], "weight", lambda weight: weight + offset
        )
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[rows, heads * size]`, and norms each head. A norm of the hidden state has one head."""
        return ops.rms_norm(x, self.weight, self.epsilon)


class LayerNorm:
    def __init__(
        self, checkpoint: Checkpoint, module: str, size: int, epsilon: float, learnt: bool = True
    ) -> None:
        whole = [OutputShard(module, size, range(size))]
        self.weight = checkpoint.vector(whole, "weight") if learnt else checkpoint.constant(size, 1.0)
        self.bias = checkpoint.vector(whole, "bias") if learnt else checkpoint.constant(size, 0.0)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[rows, size]`, and gives the same shape."""
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon)
