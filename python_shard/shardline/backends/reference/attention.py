"""Attention in plain torch, over a cache of `[places, heads, width]`."""

import torch
from torch import Tensor
from torch.nn import functional

from shardline.graph.interface import BLOCK_TOKENS, Scoring

# Bounds what attention holds beside its inputs and output.
ATTENTION_SCORES = 1 << 23


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    scoring: Scoring,
) -> Tensor:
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


def cached_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 has no infinity, so what is too large for it is held at its largest."""
    largest = torch.finfo(dtype).max
    return (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype)


def places_of(blocks: Tensor, length: int) -> Tensor:
    positions = torch.arange(length)
    return blocks[positions // BLOCK_TOKENS].long() * BLOCK_TOKENS + positions % BLOCK_TOKENS
