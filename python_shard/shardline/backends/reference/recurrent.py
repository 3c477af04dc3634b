"""The recurrent ops on one sequence's rows, in float32. Both change the state in place."""

import torch
from torch import Tensor
from torch.nn import functional

from shardline.progress import PROGRESS
from shardline.weights.sharding import HeadShare


def convolve(x: Tensor, state: Tensor, taps: Tensor) -> Tensor:
    rows = torch.cat([state, x.float()])
    state.copy_(rows[len(x) :])
    weighted = [tap * rows[at : at + len(x)] for at, tap in enumerate(taps.view(len(state) + 1, -1))]
    return functional.silu(sum(weighted[1:], weighted[0]))


def recur(
    qkv: Tensor, gates: Tensor, state: Tensor, rates: Tensor, offsets: Tensor, heads: HeadShare
) -> Tensor:
    count, key_dim, value_dim = state.shape
    q, k, v = qkv.float().split([len(heads.key_values) * key_dim] * 2 + [count * value_dim], dim=1)
    key_head = (torch.arange(count, device=state.device) + heads.skipped) // heads.group
    q, k = (_unit(each.unflatten(1, (-1, 1, key_dim)))[:, key_head] for each in (q, k))
    b, a = gates.float().chunk(2, dim=1)
    strengths = b.sigmoid()
    fadings = (-rates * functional.softplus(a + offsets)).exp()
    results = []
    for row, value in enumerate(v.unflatten(1, (count, 1, value_dim))):
        PROGRESS.count += 1
        state.mul_(fadings[row, :, None, None])
        state.baddbmm_(k[row].mT, (value - k[row] @ state) * strengths[row, :, None, None])
        results.append((q[row] @ state).flatten())
    return torch.stack(results).mul_(key_dim**-0.5)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
