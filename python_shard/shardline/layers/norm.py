"""Norms. Every rank holds them whole."""

from shardline.ops.interface import Ops, Rows
from shardline.weights.checkpoint import Checkpoint, Part


class RmsNorm:
    def __init__(self, checkpoint: Checkpoint, module: str, size: int, epsilon: float) -> None:
        self.weight = checkpoint.vector([Part(module, size, range(size))], "weight")
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.rms_norm(x, self.weight, self.epsilon)


class LayerNorm:
    def __init__(self, checkpoint: Checkpoint, module: str, size: int, epsilon: float) -> None:
        whole = [Part(module, size, range(size))]
        self.weight, self.bias = checkpoint.vector(whole, "weight"), checkpoint.vector(whole, "bias")
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon)
