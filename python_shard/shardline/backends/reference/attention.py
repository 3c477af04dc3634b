"""Paged attention in plain torch, over a KV cache of `[blocks * block_size, kv heads, width]`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.reference import integer_cache
from shardline.graph.attributes import Scoring
from shardline.graph.nodes import Attend
from shardline.progress import PROGRESS

# Bounds what attention holds beside its inputs and output.
MAX_ATTENTION_SCORES = 1 << 23


class Span(NamedTuple):
    """One sequence's tokens in a step."""

    slot: int
    start: int
    tokens: int


def cache_rows_of(block_table: Tensor, length: int, block_size: int) -> Tensor:
    """Gives `[length]`: the row of the cache that holds each of a sequence's positions."""
    positions = torch.arange(length)
    return block_table[positions // block_size].long() * block_size + positions % block_size


def write_cache(
    node: Attend, k: Tensor, v: Tensor, cache: Tensor, spans: Sequence[Span], cache_rows: Sequence[Tensor]
) -> None:
    halves = (v, k) if node.cache.latent else (k, v)
    by_head = [half.reshape(len(half), node.cache.heads, -1) for half in halves]
    new = integer_cache.quantize(node.cache, *by_head) if node.cache.code_bits else torch.cat(by_head, dim=2)
    if cache.dtype == torch.float8_e4m3fn:
        # FP8 has no infinity, so what is too large for it is held at its largest.
        largest = torch.finfo(cache.dtype).max
        new = new.clamp(-largest, largest)
    written = [rows[span.start :] for span, rows in zip(spans, cache_rows, strict=True)]
    cache[torch.cat(written)] = new.to(cache.dtype)


def paged_attention(
    node: Attend,
    q: Tensor,
    cache: Tensor,
    spans: Sequence[Span],
    cache_rows: Sequence[Tensor],
    alibi: Tensor | None,
    sinks: Tensor | None,
    ahead: Tensor | None = None,
    behind: Tensor | None = None,
) -> Tensor:
    """Gathers each sequence's keys and values, and attends to them a few queries at a time."""
    spec = node.cache
    heads = len(node.heads.queries)
    window = spec.group.window
    kv_head = (torch.arange(heads, device=q.device) + node.heads.skipped) // node.heads.group
    queries = q.reshape(len(q), heads, -1).transpose(0, 1)  # [heads, tokens, key_dim]
    results = []
    first_row = 0
    for (_, start, count), rows in zip(spans, cache_rows, strict=True):
        oldest = max(0, start + 1 - window) if window else 0
        seen = cache[rows[oldest:]]
        seen = integer_cache.dequantize(spec, seen, q.dtype) if spec.code_bits else seen.to(q.dtype)
        seen = seen.transpose(0, 1)  # [kv heads, keys, width]
        seen = seen.expand(heads, -1, -1) if spec.heads == 1 else seen[kv_head]
        keys = seen[:, :, : spec.key_dim]
        values = seen[:, :, : spec.value_dim] if spec.latent else seen[:, :, spec.key_dim :]
        positions = torch.arange(oldest, start + count, device=q.device)
        bias = None if alibi is None else alibi[:, None, oldest : start + count]
        at_once = max(1, MAX_ATTENTION_SCORES // (heads * len(positions)))
        for first in range(0, count, at_once):
            PROGRESS.count += 1
            last = min(count, first + at_once)
            own = positions[start - oldest + first : start - oldest + last, None]
            age, reach = own - positions, own % window + 1 if node.scoring.chunked else window
            own_rows = slice(first_row + first, first_row + last)
            visible = age >= (0 if ahead is None else -ahead[own_rows, None])  # [queries, keys]
            if window:
                visible &= age < reach
            if behind is not None:
                visible &= age <= behind[own_rows, None]
            some = queries[:, own_rows]
            results.append(_attention(some, keys, values, visible, bias, sinks, node.scoring))
        first_row += count
    return torch.cat(results, dim=1).transpose(0, 1).flatten(1)


def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    scoring: Scoring,
) -> Tensor:
    """Queries, keys and values are `[heads, tokens, dim]`."""
    if not scoring.cap and bias is None and sinks is None:
        q, k, v = queries[None], keys[None], values[None]
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scoring.scale)[0]
    scores = (queries @ keys.mT).float() * scoring.scale
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    if bias is not None:
        scores += bias
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], dim=2)
    return scores.softmax(2)[:, :, : keys.shape[1]].to(values.dtype) @ values
