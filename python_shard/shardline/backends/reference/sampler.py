"""Samples tokens from logits in plain torch. This defines what every back end's sampling kernel does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline.backends.host_sampler import NO_TOKEN, Filters


def sample_tokens(logits: Tensor, filters: Sequence[Filters]) -> list[int]:
    """Chooses a token for each row of the `[rows, vocabulary]` logits, by the Gumbel-max trick.

    Each filter keeps the tokens nearest to some point, ties included. Unless a row is greedy, its logits are
    left as they were sampled from: shifted, scaled, and minus infinity where a filter removed the token.
    """
    highest, tokens = logits.max(dim=1)
    for row, own in enumerate(filters):
        if own.temperature == 0:
            continue
        scaled = logits[row].sub_(highest[row]).div_(torch.tensor(own.temperature, device=logits.device))
        if 0 < own.top_k < len(scaled):
            scaled.masked_fill_(scaled < scaled.topk(own.top_k).values[-1], -torch.inf)
        if own.top_p < 1:
            _keep_nearest(scaled, -scaled, own.top_p)
        if own.typical_p < 1:
            mean = (scaled.softmax(0) * scaled).nansum()
            _keep_nearest(scaled, (scaled - mean).abs(), own.typical_p)
        times = _waiting_times(len(scaled), own.first_key, own.second_key, scaled.device)
        tokens[row] = (scaled - times.log()).argmax()
    return torch.where(highest.isfinite(), tokens, NO_TOKEN).tolist()


def _keep_nearest(logits: Tensor, distances: Tensor, mass: float) -> None:
    ordered, order = distances.sort()
    gathered = logits.double().softmax(0)[order].cumsum(0)
    limit = ordered[(gathered < mass).sum().clamp(max=len(logits) - 1)]
    logits.masked_fill_(distances > limit, -torch.inf)


def _waiting_times(count: int, first_key: int, second_key: int, device: torch.device) -> Tensor:
    """Gives exponential noise. The token with the highest probability over its time is a fair sample."""
    bits = _scramble(_scramble(torch.arange(count, device=device) + first_key & 0xFFFF_FFFF) ^ second_key)
    return -torch.log1p(-(bits.double() + 0.5) / 2**32)


def _scramble(bits: Tensor) -> Tensor:
    bits = (bits ^ bits >> 16) * 0x21F0_AAAD & 0xFFFF_FFFF
    bits = (bits ^ bits >> 15) * 0x735A_2D97 & 0xFFFF_FFFF
    return bits ^ bits >> 15
