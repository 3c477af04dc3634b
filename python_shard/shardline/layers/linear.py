"""Linear layers, split across shards by output or by input."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardline.ops.interface import Ops, Rows
from shardline.weights.checkpoint import Checkpoint, Part
from shardline.weights.handles import Matrix, Vector


@dataclass(frozen=True)
class Storage:
    """How a family saves its linear modules."""

    bias: bool = False
    # GPT-2 stores `[inputs, outputs]`.
    transposed: bool = False


class SplitOutputs:
    """This rank's outputs of one or more modules with the same input, as one product."""

    def __init__(self, checkpoint: Checkpoint, parts: Sequence[Part], inputs: int, storage: Storage) -> None:
        self.matrix = checkpoint.matrix(parts, inputs, range(inputs), storage.transposed)
        self.bias = checkpoint.vector(parts, "bias") if storage.bias else None
        self.widths = [len(part.ours) for part in parts]

    def __call__(self, ops: Ops, x: Rows) -> Sequence[Rows]:
        return ops.columns(ops.linear(x, self.matrix, self.bias), self.widths)


class SplitInputs:
    """A module of which this rank has some inputs. The ranks' products are summed."""

    def __init__(
        self, checkpoint: Checkpoint, module: str, inputs: int, ours: range, outputs: int, storage: Storage
    ) -> None:
        whole = [Part(module, outputs, range(outputs))]
        self.matrix: Matrix = checkpoint.matrix(whole, inputs, ours, storage.transposed)
        self.bias: Vector | None = None
        if storage.bias and checkpoint.plan.rank == 0:
            self.bias = checkpoint.vector(whole, "bias")

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.sum_shards(ops.linear(x, self.matrix, self.bias))
