"""From logits to tokens. A row's result depends on nothing but that row, its settings and its tokens."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from shardline.backends.reference.sampler import NO_TOKEN, apply_min_p
from shardline.engine.bans import Bans, allowed_tokens
from shardline.graph.interface import Backend
from shardline.proto import shard_pb2 as protocol

Tokens = NDArray[np.int32]
LARGEST = torch.finfo(torch.float32).max


class Sampler:
    """One sequence's settings. It keeps no state, so it is the same after a preemption or a restart."""

    def __init__(self, settings: protocol.Sampling) -> None:
        self.logprobs, self.top_n = settings.logprobs, settings.top_n
        self._seed, self.count_from = settings.seed, settings.count_from
        self.frequency = settings.frequency_penalty
        self.presence = settings.presence_penalty
        self.repetition = settings.repetition_penalty if settings.HasField("repetition_penalty") else 1.0
        self._filters = (
            settings.temperature,
            settings.top_k,
            settings.top_p if settings.HasField("top_p") else 1.0,
            settings.typical_p if settings.HasField("typical_p") else 1.0,
        )
        self.bans = Bans(settings)
        self.min_p = settings.min_p if settings.temperature else 0.0
        self.bias = None
        if bias := settings.logit_bias:
            # A bias may name the whole vocabulary, so it is never made into a list of Python objects.
            ids = np.fromiter(bias, np.int32, len(bias))
            amounts = np.fromiter((bias[token] for token in bias), np.float32, len(bias))
            self.bias = (torch.from_numpy(ids), torch.from_numpy(amounts))

    @property
    def is_penalised(self) -> bool:
        return bool(self.repetition != 1 or self.frequency or self.presence)

    def adjust(self, logits: torch.Tensor, row: int, tokens: Tokens) -> None:
        """Applies the penalties and the bias, touching only the logits that they concern."""
        if self.repetition != 1:
            # A token that is listed twice gets the same value twice.
            seen = torch.from_numpy(tokens).to(logits.device, torch.int64)
            values = logits[row].gather(0, seen)
            penalised = torch.where(values.signbit(), values * self.repetition, values / self.repetition)
            logits[row].scatter_(0, seen, penalised.clamp_(-LARGEST, LARGEST))
        if (self.frequency or self.presence) and len(tokens) > self.count_from:
            ids, counts = np.unique(tokens[self.count_from :], return_counts=True)
            amounts = (-self.frequency * counts - self.presence).astype(np.float32)
            _add(logits[row], torch.from_numpy(ids), torch.from_numpy(amounts))
        if self.bias:
            _add(logits[row], *self.bias)

    def draw_settings(self, position: int) -> tuple[float, ...]:
        if self._filters[0] == 0:
            return (*self._filters, 0, 0)
        digest = hashlib.blake2b(struct.pack("<QQ", self._seed, position), digest_size=8).digest()
        return (*self._filters, *struct.unpack("<II", digest))


def _add(logits: torch.Tensor, ids: torch.Tensor, amounts: torch.Tensor) -> None:
    logits.index_add_(0, ids.to(logits.device), amounts.to(logits.device))


def sample(
    backend: Backend,
    logits: torch.Tensor,
    rows: Sequence[tuple[Sampler, Tokens]],
    masks: Sequence[bytes] = (),
) -> list[protocol.Token | None]:
    """Chooses each row's next token, or `None` where its logits are not finite. Changes the logits."""
    raw = {}
    for row, (sampler, tokens) in enumerate(rows):
        if sampler.logprobs == protocol.Sampling.RAW:
            raw[row] = logits[row].log_softmax(0)
        sampler.adjust(logits, row, tokens)
    for row, mask in enumerate(masks):
        if mask:
            ruled_out = torch.from_numpy(~allowed_tokens(mask, logits.shape[1]))
            logits[row].masked_fill_(ruled_out.to(logits.device), -torch.inf)
    settings = []
    for row, (sampler, tokens) in enumerate(rows):
        if sampler.bans:
            banned = sampler.bans.after(tokens, masks[row] if masks else b"", logits.shape[1])
            logits[row].index_fill_(0, torch.from_numpy(banned).to(logits.device), -torch.inf)
        temperature, top_k, top_p, *others = sampler.draw_settings(len(tokens))
        if sampler.min_p:
            kept = apply_min_p(logits[row : row + 1], temperature, int(top_k), sampler.min_p)
            top_p = min(1.0, top_p / kept.item())
        settings.append((temperature, top_k, top_p, *others))
    chosen: list[protocol.Token | None] = []
    for row, token in enumerate(backend.draw(logits, settings)):
        sampler = rows[row][0]
        if token == NO_TOKEN:
            chosen.append(None)
        elif sampler.logprobs == protocol.Sampling.NONE:
            chosen.append(protocol.Token(id=token))
        else:
            logprobs = raw[row] if row in raw else logits[row].log_softmax(0)
            chosen.append(describe(token, logprobs, sampler.top_n))
    return chosen


def describe(token: int, logprobs: torch.Tensor, top_n: int) -> protocol.Token:
    top_logprobs, top_ids = (
        (each.tolist() for each in logprobs.topk(min(top_n, len(logprobs)))) if top_n else ([], [])
    )
    return described(token, logprobs[token].item(), top_ids, top_logprobs)


def described(
    token: int, logprob: float, top_ids: Sequence[int], top_logprobs: Sequence[float]
) -> protocol.Token:
    """Tokens that were ruled out come last among the likeliest, and are left out."""
    possible = sum(each > -torch.inf for each in top_logprobs)
    return protocol.Token(
        id=token, logprob=logprob, top_ids=top_ids[:possible], top_logprobs=top_logprobs[:possible]
    )
