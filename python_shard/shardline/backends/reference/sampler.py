"""Choosing tokens from logits, in plain torch. This defines what every back end's `draw` does."""

from collections.abc import Sequence

import torch
from torch import Tensor

NO_TOKEN = -1
DrawSettings = Sequence[tuple[float, ...]]


def draw(logits: Tensor, settings: DrawSettings) -> list[int]:
    """Chooses a token for each row, or `NO_TOKEN` if it holds NaN or has no finite maximum.

    A row of settings is temperature (0 for greedy), top-k, top-p, typical-p and two 32-bit keys. Each
    filter keeps the tokens nearest to some point, ties included. A sampled row's logits are left as they
    were drawn from: shifted, scaled, and minus infinity where a filter removed the token.
    """
    highest, tokens = logits.max(dim=1)
    for row, (temperature, top_k, top_p, typical_p, key, second_key) in enumerate(settings):
        if temperature == 0:
            continue
        scaled = logits[row].sub_(highest[row]).div_(torch.tensor(temperature, device=logits.device))
        if 0 < top_k < len(scaled):
            scaled.masked_fill_(scaled < scaled.topk(int(top_k)).values[-1], -torch.inf)
        if top_p < 1:
            _keep_nearest(scaled, -scaled, top_p)
        if typical_p < 1:
            mean = (scaled.softmax(0) * scaled).nansum()
            _keep_nearest(scaled, (scaled - mean).abs(), typical_p)
        times = _waiting_times(len(scaled), int(key), int(second_key), scaled.device)
        tokens[row] = (scaled - times.log()).argmax()
    return torch.where(highest.isfinite(), tokens, NO_TOKEN).tolist()


def apply_min_p(logits: Tensor, temperature: float, top_k: int, min_p: float) -> Tensor:
    """Rules out, ahead of a draw, the tokens that are under `min_p` times as likely as their row's best.

    Gives the share of each row's top-k mass that is left. Min-p is meant to follow top-p, and dividing
    top-p by this share makes the draw keep the same tokens as if it did.
    """
    weights = ((logits - logits.amax(dim=1, keepdim=True)) / temperature).exp_()
    logits.masked_fill_(weights < min_p, -torch.inf)
    if 0 < top_k < logits.shape[1]:
        weights = weights.topk(top_k).values
    return weights.masked_fill(weights < min_p, 0).sum(dim=1) / weights.sum(dim=1)


def _keep_nearest(logits: Tensor, distances: Tensor, mass: float) -> None:
    ordered, order = distances.sort()
    gathered = logits.double().softmax(0)[order].cumsum(0)
    limit = ordered[(gathered < mass).sum().clamp(max=len(logits) - 1)]
    logits.masked_fill_(distances > limit, -torch.inf)


def _waiting_times(count: int, first_key: int, second_key: int, device: torch.device) -> Tensor:
    """Exponential times. The token with the highest probability over time is a fair draw."""
    bits = _scramble(_scramble(torch.arange(count, device=device) + first_key & 0xFFFF_FFFF) ^ second_key)
    return -torch.log1p(-(bits.double() + 0.5) / 2**32)


def _scramble(bits: Tensor) -> Tensor:
    bits = (bits ^ bits >> 16) * 0x21F0_AAAD & 0xFFFF_FFFF
    bits = (bits ^ bits >> 15) * 0x735A_2D97 & 0xFFFF_FFFF
    return bits ^ bits >> 15
