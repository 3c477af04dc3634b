"""Launches the ops over runs of columns, and over the streams of hyper-connections."""

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.card import tile_of
from shardline.backends.triton.kernels import streams
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.rowwise import Rowwise, stride_of
from shardline.graph.nodes import DotRuns, MixStreams, NormRuns, StreamWeights


def dot_runs(queue: Queue, node: DotRuns, a: Tensor, b: Tensor) -> Tensor:
    out = queue.empty(len(a), node.out.width, dtype=torch.float32)
    rows, columns = queue.card.row_tile(min(node.run, a.shape[1]))
    queue.launch(
        streams.dot_runs,
        (ceil_div(len(a), rows), node.out.width),
        *(out, a, b, a.stride(0), b.stride(0), *a.shape, node.run, node.first),
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


def norm_runs(queue: Queue, node: NormRuns, x: Tensor, squares: Tensor, weight: Tensor) -> Tensor:
    out = queue.empty(*x.shape, dtype=x.dtype)
    sizes = (x.stride(0), squares.stride(0), *x.shape, node.run, node.first)
    Rowwise(queue).launch(streams.norm_runs, out, x, squares, weight, *sizes, float(node.epsilon))
    return out


def mix_streams(queue: Queue, node: MixStreams, x: Tensor, weights: Tensor | None) -> Tensor:
    out = queue.empty(len(x), node.out.width, dtype=x.dtype)
    sizes = (x.stride(0), stride_of(weights), *out.shape, node.dim)
    Rowwise(queue).launch(streams.mix_streams, out, x, weights, *sizes, SOURCES=x.shape[1] // node.dim)
    return out


def stream_weights(
    queue: Queue, node: StreamWeights, logits: Tensor, scales: Tensor, bases: Tensor
) -> Tensor:
    out = queue.empty(*logits.shape, dtype=torch.float32)
    rows = 2 * queue.card.stretch**2
    queue.launch(
        streams.stream_weights,
        (ceil_div(len(out), rows),),
        *(out, logits, scales, bases, logits.stride(0), len(out), node.iterations, float(node.epsilon)),
        STREAMS=node.streams,
        WIDTH=node.out.width,
        ROWS=rows,
        TILE=tile_of(node.streams, 2),
        # One warp reduces without shared memory.
        num_warps=1,
    )
    return out
