"""The two linear layers of tensor parallelism, as in Megatron-LM.

A column-parallel layer gives each rank some of the outputs. A row-parallel layer takes just those as its
inputs, and gives a partial sum. So attention and the MLP each need one all-reduce (`models/decoder.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.weights.checkpoint import Checkpoint, OutputShard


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
        shards: Sequence[OutputShard],
        inputs: int,
        stored_as: StoredAs,
        local: range | None = None,
    ) -> None:
        """`local` are the inputs that this rank has, if not all."""
        self.matrix = checkpoint.matrix(shards, inputs, local or range(inputs), stored_as.transposed)
        self.bias = checkpoint.vector(shards, "bias") if stored_as.bias else None

    @staticmethod
    def whole(
        checkpoint: Checkpoint, module: str, outputs: int, inputs: int, stored_as: StoredAs
    ) -> "ColumnParallelLinear":
        """Reads a small module, which every rank holds."""
        return ColumnParallelLinear(
            checkpoint, [OutputShard(module, outputs, range(outputs))], inputs, stored_as
        )

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[rows, inputs]`, and gives `[rows, local outputs]`."""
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
        int4_bits: int = 4,
    ) -> None:
        whole = [OutputShard(module, outputs, range(outputs), int4_bits)]
        self.matrix = checkpoint.matrix(whole, inputs, local, stored_as.transposed)
        self.bias = checkpoint.vector(whole, "bias") if stored_as.bias and checkpoint.plan.rank == 0 else None

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[rows, local inputs]`, and gives `[rows, outputs]`."""
        return ops.linear(x, self.matrix, self.bias)
