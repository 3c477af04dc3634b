"""Launches the recurrent ops."""

from torch import Tensor

from shardline.ops.interface import RECURRENT
from shardline.ops.triton.card import tile_of, tiles_in
from shardline.ops.triton.inputs import DeviceInputs
from shardline.ops.triton.kernels import recurrent
from shardline.ops.triton.queue import Queue
from shardline.weights.plan import HeadShare


def convolve(queue: Queue, step: DeviceInputs, x: Tensor, taps: Tensor, states: Tensor) -> Tensor:
    out, blocks, (_, earlier, width) = (
        queue.empty(*x.shape, dtype=x.dtype),
        step.tables[RECURRENT],
        states.shape,
    )
    columns = min(tile_of(width), 64 * queue.card.stretch)
    queue.launch(
        recurrent.convolve,
        (step.span_count, tiles_in(width, columns)),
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
    (_, heads, key_dim, value_dim), blocks, stretch = states.shape, step.tables[RECURRENT], queue.card.stretch
    out = queue.empty(len(qkv), heads * value_dim, dtype=qkv.dtype)
    columns = min(tile_of(value_dim), 32 * stretch)
    queue.launch(
        recurrent.recur,
        (step.span_count, tiles_in(heads, stretch), tiles_in(value_dim, columns)),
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
