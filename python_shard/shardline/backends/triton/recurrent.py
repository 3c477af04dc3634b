"""Launches the recurrent ops."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.card import tile_of
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.kernels import recurrent
from shardline.backends.triton.queue import Queue
from shardline.graph.cache import RECURRENT
from shardline.graph.inputs import StepInput
from shardline.weights.sharding import HeadShare

# The chunked prefill takes so many tokens at a time. With more, its registers spill.
CHUNK = 16
# In a mixed step, so many programs take turns at the spans, whose number only the device knows.
SPANS_AT_ONCE, PROMPTS_AT_ONCE = 32, 4


class Recurrence(NamedTuple):
    """One layer's gated delta rule, or with `skips` its Mamba-2 scan, in one step."""

    # `[tokens, heads * value_dim]`.
    out: Tensor
    # `[tokens, 2 * key heads * key_dim + heads * value_dim]`.
    qkv: Tensor
    # `[tokens, 2 * heads]`, or in a scan `[tokens, heads]`.
    gates: Tensor
    # These two are `[heads]`.
    rates: Tensor
    offsets: Tensor
    # `[blocks, heads, key_dim, value_dim]`.
    states: Tensor
    heads: HeadShare
    skips: Tensor | None = None
    limits: tuple[float, float] = (0.0, 0.0)


def convolve(
    queue: Queue,
    step: DeviceInputs,
    x: Tensor,
    taps: Tensor,
    states: Tensor,
    bias: Tensor | None,
    is_activated: bool,
) -> Tensor:
    """Takes `[tokens, width]`, and gives the same shape. `states` is `[blocks, taps - 1, width]`."""
    out = queue.empty(*x.shape, dtype=x.dtype)
    block_tables = step.block_tables[RECURRENT]
    _, earlier, width = states.shape
    columns = min(tile_of(width), 64 * queue.card.stretch)
    queue.launch(
        recurrent.convolve,
        (_span_programs(step), ceil_div(width, columns)),
        *(out, x, taps, bias, states, step.spans, step.span_counts, block_tables),
        step[StepInput.STATE_COPIES],
        *(x.stride(0), block_tables.stride(0), width),
        EARLIER=earlier,
        ACTIVATED=is_activated,
        ROWS=tile_of(earlier, 16),
        COLUMNS=columns,
    )
    return out


def recur_by_token(
    queue: Queue, step: DeviceInputs, recurrence: Recurrence, all_spans: bool, copies: Tensor | None = None
) -> None:
    """Serves the spans of one token, or `all_spans`. Given `copies`, it only copies the states."""
    _, heads, _, value_dim = recurrence.states.shape
    stretch = queue.card.stretch
    columns = min(tile_of(value_dim), 32 * stretch)
    grid = (_span_programs(step), ceil_div(heads, stretch), ceil_div(value_dim, columns))
    _launch(
        queue, step, recurrent.recur, grid, recurrence, copies, HEADS=stretch, COLUMNS=columns, ALL=all_spans
    )


def recur_by_chunk(queue: Queue, step: DeviceInputs, recurrence: Recurrence) -> None:
    """Serves the spans of several tokens."""
    _, heads, _, value_dim = recurrence.states.shape
    # Without wgmma, 32 columns of the state do not fit in the registers.
    columns = min(tile_of(value_dim, 16), (32 if queue.card.capability == 90 else 16) * queue.card.stretch)
    programs = 1 if queue.card.interpreted else min(step.max_spans, PROMPTS_AT_ONCE)
    grid = (programs, heads, ceil_div(value_dim, columns))
    _launch(
        *(queue, step, recurrent.recur_in_chunks, grid, recurrence),
        CHUNK=CHUNK,
        COLUMNS=columns,
        PRECISION="ieee" if recurrence.qkv.dtype == torch.float32 else "tf32",
        num_warps=8,
        num_stages=1,
        maxnreg=255,
    )


def _span_programs(step: DeviceInputs) -> int:
    return min(step.max_spans, SPANS_AT_ONCE) if step.shape.is_mixed else step.max_spans


def _launch(
    queue: Queue,
    step: DeviceInputs,
    kernel: Any,
    grid: tuple[int, ...],
    recurrence: Recurrence,
    *further: Tensor | None,
    **settings: object,
) -> None:
    out, qkv, gates, rates, offsets, states, share, skips, limits = recurrence
    _, heads, key_dim, value_dim = states.shape
    block_tables = step.block_tables[RECURRENT]
    queue.launch(
        kernel,
        grid,
        *(out, qkv, gates, rates, offsets, skips, states, step.spans, step.span_counts, block_tables),
        *(qkv.stride(0), gates.stride(0), block_tables.stride(0)),
        *(heads, len(share.key_values), share.group, share.skipped),
        *(min(float(limit), torch.finfo(torch.float32).max) for limit in limits),
        *further,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_TILE=tile_of(key_dim, 16),
        **settings,
    )
