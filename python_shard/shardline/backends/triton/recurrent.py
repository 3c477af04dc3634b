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
    """Takes `[tokens, width]`, and gives the same shape. `states` is `[blocks, taps - 1, width]`."""
    out = queue.empty(*x.shape, dtype=x.dtype)
    block_tables = step.block_tables[RECURRENT]
    _, earlier, width = states.shape
    columns = min(tile_of(width), 64 * queue.card.stretch)
    queue.launch(
        recurrent.convolve,
        (step.span_count, ceil_div(width, columns)),
        *(out, x, taps, states, step.spans, block_tables, x.stride(0), block_tables.stride(0), width),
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
    """Runs the gated delta rule, and gives `[tokens, heads * value_dim]`.

    `qkv` is `[tokens, 2 * key heads * key_dim + heads * value_dim]`, `gates` is `[tokens, 2 * heads]`, and
    `states` is `[blocks, heads, key_dim, value_dim]`. `learnt` has the rates and the offsets, each `[heads]`.
    """
    _, heads, key_dim, value_dim = states.shape
    block_tables = step.block_tables[RECURRENT]
    stretch = queue.card.stretch
    out = queue.empty(len(qkv), heads * value_dim, dtype=qkv.dtype)
    columns = min(tile_of(value_dim), 32 * stretch)
    queue.launch(
        recurrent.recur,
        (step.span_count, ceil_div(heads, stretch), ceil_div(value_dim, columns)),
        *(out, qkv, gates, *learnt, states, step.spans, block_tables),
        *(qkv.stride(0), gates.stride(0), block_tables.stride(0)),
        *(heads, len(share.key_values), share.group, share.skipped),
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        HEADS=stretch,
        KEY_TILE=tile_of(key_dim),
        COLUMNS=columns,
    )
    return out
