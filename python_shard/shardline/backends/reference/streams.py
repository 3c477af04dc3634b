"""The ops over runs of columns, and over the streams of hyper-connections. They compute in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from shardline.graph.nodes import DotRuns, NormRuns, StreamWeights


def dot_runs(node: DotRuns, a: Tensor, b: Tensor) -> Tensor:
    after = node.out.width * node.run - node.first - a.shape[1]
    return functional.pad(a.float() * b.float(), (node.first, after)).view(len(a), -1, node.run).sum(2)


def norm_runs(node: NormRuns, x: Tensor, squares: Tensor, weight: Tensor) -> Tensor:
    runs = (torch.arange(x.shape[1], device=x.device) + node.first) // node.run
    return (x * (squares / node.run + node.epsilon).rsqrt()[:, runs] * weight).to(x.dtype)


def mix_streams(x: Tensor, weights: Tensor | None, dim: int, width: int) -> Tensor:
    streams = x.float().reshape(len(x), -1, dim)
    if weights is None:
        return streams.sum(1).repeat(1, width // dim).to(x.dtype)
    return (weights.float().reshape(len(x), width // dim, -1) @ streams).flatten(1).to(x.dtype)


def stream_weights(node: StreamWeights, logits: Tensor, scales: Tensor, bases: Tensor) -> Tensor:
    count, epsilon = node.streams, node.epsilon
    logits = logits.float() * scales + bases
    reads = logits[:, :count].sigmoid() + epsilon
    if logits.shape[1] == count:
        return reads
    mixing = logits[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + epsilon
    # The targets are normalized first and last, and the sources in between.
    for _ in range(2 * node.iterations - 1):
        mixing = mixing.mT / (mixing.mT.sum(2, keepdim=True) + epsilon)
    return torch.cat([reads, 2 * logits[:, count : 2 * count].sigmoid(), mixing.flatten(1)], dim=1)
