"""The recurrent ops on one sequence's rows, in float32. Each changes the state in place."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shardline.graph.nodes import Scan
from shardline.progress import PROGRESS
from shardline.weights.sharding import HeadShare


def convolve(x: Tensor, state: Tensor, taps: Tensor, bias: Tensor | None, is_activated: bool) -> Tensor:
    rows = torch.cat([state, x.float()])
    state.copy_(rows[len(x) :])
    weighted = [tap * rows[at : at + len(x)] for at, tap in enumerate(taps.view(len(state) + 1, -1))]
    total = sum(weighted[1:], weighted[0] if bias is None else weighted[0] + bias)
    return functional.silu(total) if is_activated else total


def recur(
    qkv: Tensor, gates: Tensor, state: Tensor, rates: Tensor, offsets: Tensor, heads: HeadShare
) -> Tensor:
    q, k, v = _by_head(qkv, state, heads)
    q, k = _unit(q), _unit(k)
    b, a = gates.float().chunk(2, dim=1)
    strengths = b.sigmoid()
    fadings = (-rates * functional.softplus(a + offsets)).exp()
    results = []
    for row, value in enumerate(v):
        PROGRESS.count += 1
        state.mul_(fadings[row, :, None, None])
        state.baddbmm_(k[row].mT, (value - k[row] @ state) * strengths[row, :, None, None])
        results.append((q[row] @ state).flatten())
    return torch.stack(results).mul_(state.shape[1] ** -0.5)


def scan(node: Scan, qkv: Tensor, gates: Tensor, state: Tensor, learnt: Sequence[Tensor]) -> Tensor:
    rates, offsets, skips = learnt
    q, k, v = _by_head(qkv, state, node.heads)
    steps = functional.softplus(gates.float() + offsets).clamp(*node.limits)
    results = []
    for row, (value, step) in enumerate(zip(v, steps, strict=True)):
        PROGRESS.count += 1
        state.mul_((-rates * step).exp()[:, None, None]).baddbmm_(k[row].mT, value * step[:, None, None])
        results.append((q[row] @ state + skips[:, None, None] * value).flatten())
    return torch.stack(results)


def _by_head(qkv: Tensor, state: Tensor, heads: HeadShare) -> tuple[Tensor, Tensor, Tensor]:
    """Gives q, k and v, each `[tokens, value heads, 1, dim]`."""
    count, key_dim, value_dim = state.shape
    q, k, v = qkv.float().split([len(heads.key_values) * key_dim] * 2 + [count * value_dim], dim=1)
    key_head = (torch.arange(count, device=state.device) + heads.skipped) // heads.group
    q, k = (each.unflatten(1, (-1, 1, key_dim))[:, key_head] for each in (q, k))
    return q, k, v.unflatten(1, (count, 1, value_dim))


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
