"""Linear layers, split across shards by output or by input."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardline.ops.interface import Ops, Rows
from shardline.weights.checkpoint import Checkpoint, Part


@dataclass(frozen=True)
class Storage:
    """How a family saves its linear modules."""

    bias: bool = False
    # GPT-2 stores `[inputs, outputs]`.
    transposed: bool = False


class SplitOutputs:
    """This rank's outputs of one or more modules with the same input, side by side."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        parts: Sequence[Part],
        inputs: int,
        storage: Storage,
        ours: range | None = None,
    ) -> None:
        """`ours` are the inputs that this rank has, if not all."""
        self.matrix = checkpoint.matrix(parts, inputs, ours or range(inputs), storage.transposed)
        self.bias = checkpoint.vector(parts, "bias") if storage.bias else None

    @staticmethod
    def whole(
        checkpoint: Checkpoint, module: str, outputs: int, inputs: int, storage: Storage
    ) -> "SplitOutputs":
        """A small module, which every rank holds."""
        return SplitOutputs(checkpoint, [Part(module, outputs, range(outputs))], inputs, storage)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.linear(x, self.matrix, self.bias)


class SplitInputs:
    """A module of which this rank has some inputs. The ranks' products must be summed."""

    def __init__(
        self, checkpoint: Checkpoint, module: str, inputs: int, ours: range, outputs: int, storage: Storage
    ) -> None:
        whole = [Part(module, outputs, range(outputs))]
        self.matrix = checkpoint.matrix(whole, inputs, ours, storage.transposed)
        self.bias = checkpoint.vector(whole, "bias") if storage.bias and checkpoint.plan.rank == 0 else None

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.linear(x, self.matrix, self.bias)
