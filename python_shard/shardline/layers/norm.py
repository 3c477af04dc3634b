"""Norms. Every rank holds them whole, but for `ShardedRmsNorm`."""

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


class ShardedRmsNorm:
    """Norms each group of heads as one, where a rank may hold only some of a group."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        weight: OutputShard,
        group_size: int,
        epsilon: float,
        is_cut: bool,
        shared_columns: int = 0,
    ) -> None:
        """`is_cut` says whether any rank has such a part.

        An earlier rank has the first `shared_columns` too.
        """
        self.weight = checkpoint.vector([weight], "weight")
        self._first, self._groups = weight.local.start, weight.size // group_size
        self._group_size, self._epsilon = group_size, epsilon
        self._is_cut, self._shared_columns = is_cut, shared_columns

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[rows, local columns]`, and gives the same shape."""
        # A column counts on the first rank that has it. A rank with no such column adds zeros.
        skipped = self._shared_columns % x.width
        _, counted = ops.columns(x, [skipped, x.width - skipped])
        squares = ops.dot_runs(counted, counted, self._group_size, self._first + skipped, self._groups)
        if self._shared_columns == x.width:
            squares = ops.scale(squares, 0.0)
        if self._is_cut:
            squares = ops.all_reduce(squares)
        return ops.norm_runs(x, squares, self.weight, self._group_size, self._first, self._epsilon)


class UnweightedRmsNorm:
    def __init__(self, checkpoint: Checkpoint, size: int, epsilon: float) -> None:
        self.ones = checkpoint.constant(size, 1.0)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.rms_norm(x, self.ones, self.epsilon)
