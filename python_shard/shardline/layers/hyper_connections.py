"""Hyper-connections: the residual is several streams, `[rows, streams * hidden]`, which every rank holds.

A sublayer reads one mixture of the streams, and its result is added to each with a weight of its own.
"""

from dataclasses import dataclass

import torch

from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.linear import ColumnParallelLinear, StoredAs
from shardline.layers.norm import UnweightedRmsNorm
from shardline.weights.checkpoint import Checkpoint, OutputShard, Role


@dataclass(frozen=True)
class Streams:
    count: int
    hidden: int
    # This is the norms' epsilon.
    epsilon: float

    @property
    def width(self) -> int:
        return self.count * self.hidden

    def spread(self, ops: Ops, x: Value) -> Value:
        """Gives each stream a copy of `[rows, hidden]`."""
        return ops.mix_streams(x, None, self.hidden, self.count)


class ManifoldConnection:
    """DeepSeek's manifold-constrained hyper-connections (mHC), which also mix the streams with each other.

    Without a layer it only reads the streams, for the head.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        prefix: str,
        streams: Streams,
        iterations: int,
        epsilon: float,
        layer: Layer | None,
    ) -> None:
        self._streams, self._iterations, self._epsilon, self._layer = streams, iterations, epsilon, layer
        self._widths = widths = [streams.count, streams.count, streams.count**2][: 3 if layer else 1]
        self._norm = UnweightedRmsNorm(checkpoint, streams.width, streams.epsilon)
        self._matrix = checkpoint.exact_matrix(f"{prefix}fn", sum(widths), streams.width)
        self._bases = checkpoint.whole(f"{prefix}base", (sum(widths),))
        self._scales = checkpoint.derived(
            f"{prefix}scale",
            (len(widths),),
            sum(widths),
            lambda each: each.repeat_interleave(torch.tensor(widths)),
        )

    def __call__(self, ops: Ops, x: Value) -> Value:
        count, hidden = self._streams.count, self._streams.hidden
        logits = ops.linear(self._norm(ops, x), self._matrix, None)
        weights = ops.stream_weights(
            logits, self._scales, self._bases, count, self._iterations, self._epsilon
        )
        reads, *others = ops.columns(weights, self._widths)
        mixed = ops.mix_streams(x, reads, hidden, 1)
        if not self._layer:
            return mixed
        (writes, mixing), result = others, ops.all_reduce(self._layer(ops, mixed))
        return ops.add(
            ops.mix_streams(x, mixing, hidden, count), ops.mix_streams(result, writes, hidden, count)
        )


class StreamNorm:
    """Norms each stream by itself. Each has weights of its own, which are stored less 1."""

    def __init__(self, checkpoint: Checkpoint, module: str, streams: Streams) -> None:
        self._norm = UnweightedRmsNorm(checkpoint, streams.hidden, streams.epsilon)
        whole = OutputShard(module, streams.width, range(streams.width))
        self._weight = checkpoint.vector([whole], "weight", lambda weight: weight + 1)

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.scale(self._norm(ops, x), 1.0, self._weight)


class GatedConnection:
    """Qwen's gated residual, which weighs each column of each stream. Without a layer it only reads them."""

    def __init__(
        self, checkpoint: Checkpoint, at: str, streams: Streams, rank: int, layer: Layer | None
    ) -> None:
        self._streams, self._layer = streams, layer
        self._norm = StreamNorm(checkpoint, f"{at}.hc_norm", streams)
        self._down = ColumnParallelLinear.whole(
            checkpoint, f"{at}.input_mix_weight_down", rank, streams.width, StoredAs()
        )
        self._up = ColumnParallelLinear.whole(
            checkpoint, f"{at}.input_mix_weight_up", streams.width, rank, StoredAs()
        )
        if layer:
            each = OutputShard(f"{at}.block_inject_weight", streams.count, range(streams.count))
            self._writes = checkpoint.matrix([each], streams.width, range(streams.width), role=Role.GATE)

    def __call__(self, ops: Ops, x: Value) -> Value:
        count, hidden = self._streams.count, self._streams.hidden
        # The gates and the mixture are all means over the streams, so the division is done once.
        shares = ops.scale(self._norm(ops, x), 1 / count)
        gates = self._up(ops, ops.activate(self._down(ops, shares), "silu"))
        mixed = ops.mix_streams(ops.activate(gates, "sigmoid", shares), None, hidden, 1)
        if not self._layer:
            return mixed
        writes = ops.scale(ops.activate(ops.linear(shares, self._writes, None), "sigmoid"), 2.0)
        return ops.add(x, ops.mix_streams(ops.all_reduce(self._layer(ops, mixed)), writes, hidden, count))
