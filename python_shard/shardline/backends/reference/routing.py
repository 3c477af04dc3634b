"""The routers of a mixture of experts. Both give `[rows, 2 * chosen]`, as `graph/nodes.py` says."""

import torch
from torch import Tensor
from torch.nn import functional

from shardline.graph.attributes import Routing, Scores


def route(logits: Tensor, routing: Routing, bias: Tensor | None, factors: Tensor | None) -> Tensor:
    scores = _scores(logits.float(), routing.scores)
    merits = scores if bias is None else scores + bias
    merits = merits.view(len(scores), routing.groups, -1)  # [rows, groups, experts in a group]
    best_groups_first = merits.topk(routing.ranked_by).values.sum(2).argsort(1, descending=True)
    dropped = best_groups_first[:, routing.groups_kept :, None].expand(-1, -1, merits.shape[2])
    chosen = merits.scatter(1, dropped, -torch.inf).flatten(1).topk(routing.chosen).indices
    weights = _weights(scores, chosen, routing)
    return torch.cat([chosen, weights if factors is None else weights * factors[chosen]], dim=1)


def route_by_token(logits: Tensor, routing: Routing, table: Tensor, token_ids: Tensor) -> Tensor:
    chosen = table.view(-1, routing.chosen)[token_ids].long()
    weights = _weights(_scores(logits.float(), routing.scores), chosen, routing)
    are_same = chosen[:, :, None] == chosen[:, None, :]
    is_repeat = are_same.tril(-1).any(2)
    weights = (weights * are_same.sum(2)).masked_fill(is_repeat, 0)
    return torch.cat([chosen.masked_fill(is_repeat, logits.shape[1]), weights], dim=1)


def _scores(logits: Tensor, kind: Scores) -> Tensor:
    if kind == Scores.SOFTMAX:
        return logits.softmax(1)
    return logits.sigmoid() if kind == Scores.SIGMOID else functional.softplus(logits).sqrt()


def _weights(scores: Tensor, chosen: Tensor, routing: Routing) -> Tensor:
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return weights * routing.factor
