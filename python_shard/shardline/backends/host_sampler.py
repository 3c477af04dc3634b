"""The sampler of the native and reference back ends. It applies penalties, masks and min-p in torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.graph.sampling import NOISE_KEYS, SampleRow, SamplingParams, Tokens, allowed_tokens
from shardline.proto import shard_pb2 as protocol

LARGEST = torch.finfo(torch.float32).max
# What a row gets that holds NaN, or has no finite maximum.
NO_TOKEN = -1


class Filters(NamedTuple):
    """The settings that are left for the back end's own kernel, in the order that the native one reads."""

    temperature: float
    top_k: int
    top_p: float
    typical_p: float
    first_key: int
    second_key: int


# Chooses a token for each row of logits. `backends/reference/sampler.py` defines what it must do.
SampleTokens = Callable[[Tensor, Sequence[Filters]], list[int]]


class HostSampler:
    is_asynchronous = False
    last_sampled: Tensor | None = None

    def __init__(self, sample_tokens: SampleTokens) -> None:
        self._sample_tokens = sample_tokens

    def admit(self, slot: int, params: SamplingParams, tokens: Tokens) -> None:
        """It keeps nothing, and counts a row's tokens afresh for each sample."""

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> Callable[[], list[protocol.Token | None]]:
        raw_logprobs = {
            index: logits[index].log_softmax(0)
            for index, row in enumerate(rows)
            if row.params.logprobs == protocol.Sampling.RAW
        }
        filters = [_adjust(logits, index, row) for index, row in enumerate(rows)]
        sampled: list[protocol.Token | None] = []
        for index, token in enumerate(self._sample_tokens(logits, filters)):
            params = rows[index].params
            if token == NO_TOKEN:
                sampled.append(None)
            elif params.logprobs == protocol.Sampling.NONE:
                sampled.append(protocol.Token(id=token))
            else:
                logprobs = raw_logprobs[index] if index in raw_logprobs else logits[index].log_softmax(0)
                sampled.append(_describe(token, logprobs, params.top_n))
        return lambda: sampled

    def score(self, logits: Tensor, tokens: Tokens, top_n: int) -> Callable[[], list[protocol.Token]]:
        pairs = zip(tokens.tolist(), logits, strict=True)
        scored = [_describe(token, row.log_softmax(0), top_n) for token, row in pairs]
        return lambda: scored

    def fence(self) -> Callable[[], object]:
        return lambda: None


def _adjust(logits: Tensor, index: int, row: SampleRow) -> Filters:
    """Changes one row of the logits. A plain request makes no call into torch, which is slow after a step."""
    params = row.params
    if params.is_penalised:
        _apply_penalties(logits[index], params, row.tokens)
    if params.logit_bias:
        _add(logits[index], params.logit_bias.ids, params.logit_bias.amounts)
    if row.allowed:
        ruled_out = torch.from_numpy(~allowed_tokens(row.allowed, logits.shape[1]))
        logits[index].masked_fill_(ruled_out.to(logits.device), -torch.inf)
    if row.banned is not None:
        logits[index].index_fill_(0, torch.from_numpy(row.banned).to(logits.device), -torch.inf)
    top_p = params.top_p
    if params.min_p:
        kept_mass = apply_min_p(logits[index : index + 1], params.temperature, params.top_k, params.min_p)
        top_p = min(1.0, top_p / kept_mass.item())
    keys = NOISE_KEYS.unpack(params.noise_keys(row.position))
    return Filters(params.temperature, params.top_k, top_p, params.typical_p, *keys)


def _apply_penalties(logits: Tensor, params: SamplingParams, tokens: Tokens) -> None:
    """It touches only those of the `[vocabulary]` logits whose tokens have occurred."""
    if (penalty := params.repetition_penalty) != 1:
        # A token that is listed twice gets the same value twice.
        seen = torch.from_numpy(tokens).to(logits.device, torch.int64)
        values = logits.gather(0, seen)
        penalised = torch.where(values.signbit(), values * penalty, values / penalty)
        logits.scatter_(0, seen, penalised.clamp_(-LARGEST, LARGEST))
    if (params.frequency_penalty or params.presence_penalty) and len(tokens) > params.count_from:
        ids, counts = np.unique(tokens[params.count_from :], return_counts=True)
        _add(logits, ids, (-params.frequency_penalty * counts - params.presence_penalty).astype(np.float32))


def _add(logits: Tensor, ids: Tokens, amounts: NDArray[np.float32]) -> None:
    logits.index_add_(0, torch.from_numpy(ids).to(logits.device), torch.from_numpy(amounts).to(logits.device))


def apply_min_p(logits: Tensor, temperature: float, top_k: int, min_p: float) -> Tensor:
    """Rules out the tokens that are under `min_p` times as likely as their row's best.

    It gives `[rows]`, the share of each row's top-k mass that is left. Min-p is meant to follow top-p, and
    dividing top-p by this share keeps the same tokens as if it did.
    """
    weights = ((logits - logits.amax(dim=1, keepdim=True)) / temperature).exp_()
    logits.masked_fill_(weights < min_p, -torch.inf)
    if 0 < top_k < logits.shape[1]:
        weights = weights.topk(top_k).values
    return weights.masked_fill(weights < min_p, 0).sum(dim=1) / weights.sum(dim=1)


def _describe(token: int, logprobs: Tensor, top_n: int) -> protocol.Token:
    if not top_n:
        return token_message(token, logprobs[token].item(), [], [])
    top = logprobs.topk(min(top_n, len(logprobs)))
    return token_message(token, logprobs[token].item(), top.indices.tolist(), top.values.tolist())


def token_message(
    token: int, logprob: float, top_ids: Sequence[int], top_logprobs: Sequence[float]
) -> protocol.Token:
    """Tokens that were ruled out come last among the likeliest, and are left out."""
    possible = sum(each > -torch.inf for each in top_logprobs)
    return protocol.Token(
        id=token, logprob=logprob, top_ids=top_ids[:possible], top_logprobs=top_logprobs[:possible]
    )
