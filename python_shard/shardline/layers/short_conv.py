"""LFM2's gated short convolution, which stands in for attention. Tensor parallelism splits its channels."""

from shardline.graph.cache import LayerState
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAs
from shardline.weights.checkpoint import Checkpoint, OutputShard
from shardline.weights.sources.stored import shifted


class ShortConv:
    """Gives this rank's partial sum."""

    def __init__(self, checkpoint: Checkpoint, at: str, hidden: int, taps: int, stored_as: StoredAs) -> None:
        local = checkpoint.plan.share(hidden, "channels")
        thirds = [
            OutputShard(f"{at}.in_proj", 3 * hidden, shifted(local, third * hidden)) for third in range(3)
        ]
        self._inputs = ColumnParallelLinear(checkpoint, thirds, hidden, stored_as)
        channels = [OutputShard(f"{at}.conv", hidden, local)]
        self._taps = checkpoint.taps(channels, taps)
        self._bias = checkpoint.vector(channels, "bias") if stored_as.bias else None
        self._output = RowParallelLinear(checkpoint, f"{at}.out_proj", hidden, local, hidden, stored_as)
        self._state = LayerState((taps - 1, len(local)))

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[tokens, hidden]`, and gives the same shape."""
        gate_in, gate_out, values = ops.columns(self._inputs(ops, x), [self._state.shape[1]] * 3)
        mixed = ops.convolve(
            ops.multiply(gate_in, values), self._taps, self._state, self._bias, is_activated=False
        )
        return self._output(ops, ops.multiply(mixed, gate_out))
