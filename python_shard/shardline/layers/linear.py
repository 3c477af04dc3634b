"""The two linear layers of tensor parallelism, as in Megatron-LM.

A column-parallel layer gives each rank some of the outputs. A row-parallel layer takes just those as its
inputs, and gives a partial sum. So attention and the MLP each need one all-reduce (`models/decoder.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.weights.checkpoint import Checkpoint, Part


@dataclass(frozen=True)
class StoredAs:
    """How a family saves its linear modules."""

    bias: bool = False
    # GPT-2 stores `[inputs, outputs]`.
    transposed: bool = False


class ColumnParallelLinear:
    """Gives this rank's outputs of one or more modules with the same input, side by side."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        parts: Sequence[Part],
        inputs: int,
        stored_as: StoredAs,
        local: range | None = None,
    ) -> None:
        """`local` are the inputs that this rank has, if not all."""
        self.matrix = checkpoint.matrix(parts, inputs, local or range(inputs), stored_as.transposed)
        self.bias = checkpoint.vector(parts, "bias") if stored_as.bias else None

    @staticmethod
    def whole(
        checkpoint: Checkpoint, module: str, outputs: int, inputs: int, stored_as: StoredAs
    ) -> "ColumnParallelLinear":
        """A small module, which every rank holds."""
        return ColumnParallelLinear(checkpoint, [Part(module, outputs, range(outputs))], inputs, stored_as)

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.linear(x, self.matrix, self.bias)


class RowParallelLinear:
    """Takes the module's `local` inputs, and gives this rank's partial sum. Rank 0 adds the bias."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        module: str,
        inputs: int,
        local: range,
        outputs: int,
        stored_as: StoredAs,
    ) -> None:
        whole = [Part(module, outputs, range(outputs))]
        self.matrix = checkpoint.matrix(whole, inputs, local, stored_as.transposed)
        self.bias = checkpoint.vector(whole, "bias") if stored_as.bias and checkpoint.plan.rank == 0 else None

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.linear(x, self.matrix, self.bias)
