"""Launches the recurrent ops."""

from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.card import tile_of
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.kernels import recurrent
from shardline.backends.triton.queue import Queue
from shardline.graph.cache import RECURRENT
from shardline.weights.sharding import HeadShare


def convolve(queue: Queue, step: DeviceInputs, x: Tensor, taps: Tensor, states: Tensor) -> Tensor:
    out = queue.empty(*x.shape, dtype=x.dtype)
    blocks = step.block_tables[RECURRENT]
    (_, earlier, width) = states.shape
    columns = min(tile_of(width), 64 * queue.card.stretch)
    queue.launch(
        recurrent.convolve,
        (step.span_count, ceil_div(width, columns)),
        *(out, x, taps, states, step.spans, blocks, x.stride(0), blocks.stride(0), width),
        EARLIER=earlier,
        ROWS=tile_of(earlier, 16),
        COLUMNS=columns,
    )
    return out


def recur(
    queue: Queue,
    step: DeviceInputs,
    qkv: Tensor,
    gates: Tensor,
    learnt: tuple[Tensor, Tensor],
    states: Tensor,
    share: HeadShare,
) -> Tensor:
    (_, heads, key_dim, value_dim) = states.shape
    blocks = step.block_tables[RECURRENT]
    stretch = queue.card.stretch
    out = queue.empty(len(qkv), heads * value_dim, dtype=qkv.dtype)
    columns = min(tile_of(value_dim), 32 * stretch)
    queue.launch(
        recurrent.recur,
        (step.span_count, ceil_div(heads, stretch), ceil_div(value_dim, columns)),
        *(
            out,
            qkv,
            gates,
            *learnt,
            states,
            step.spans,
            blocks,
            qkv.stride(0),
            gates.stride(0),
            blocks.stride(0),
        ),
        *(heads, len(share.key_values), share.group, share.skipped),
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        HEADS=stretch,
        KEY_TILE=tile_of(key_dim),
        COLUMNS=columns,
    )
    return out
