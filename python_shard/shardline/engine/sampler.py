"""From logits to tokens. A row's result depends on nothing but that row, its settings and its tokens."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from shardline.ops.draw import NO_TOKEN
from shardline.ops.interface import Backend
from shardline.proto import shard_pb2 as protocol

Tokens = NDArray[np.int32]
LARGEST = torch.finfo(torch.float32).max


class Sampler:
    """One sequence's settings. It keeps no state, so it is the same after a preemption or a restart."""

    def __init__(self, settings: protocol.Sampling) -> None:
        self.logprobs, self.top_n = settings.logprobs, settings.top_n
        self._seed, self._count_from = settings.seed, settings.count_from
        self._frequency, self._presence = settings.frequency_penalty, settings.presence_penalty
        self._repetition = settings.repetition_penalty if settings.HasField("repetition_penalty") else 1.0
        self._filters = (
            settings.temperature,
            settings.top_k,
            settings.top_p if settings.HasField("top_p") else 1.0,
            settings.typical_p if settings.HasField("typical_p") else 1.0,
        )
        self._bias = None
        if settings.logit_bias:
            ids, amounts = zip(*settings.logit_bias.items(), strict=True)
            self._bias = (torch.tensor(ids), torch.tensor(amounts))

    def adjust(self, logits: torch.Tensor, row: int, tokens: Tokens) -> None:
        """Applies the penalties and the bias, touching only the logits that they concern."""
        if self._repetition != 1:
            # A token that is listed twice gets the same value twice.
            seen = torch.from_numpy(tokens).to(logits.device, torch.int64)
            values = logits[row].gather(0, seen)
            penalised = torch.where(values.signbit(), values * self._repetition, values / self._repetition)
            logits[row].scatter_(0, seen, penalised.clamp_(-LARGEST, LARGEST))
        if (self._frequency or self._presence) and len(tokens) > self._count_from:
            ids, counts = np.unique(tokens[self._count_from :], return_counts=True)
            amounts = (-self._frequency * counts - self._presence).astype(np.float32)
            _add(logits[row], torch.from_numpy(ids), torch.from_numpy(amounts))
        if self._bias:
            _add(logits[row], *self._bias)

    def draw_settings(self, position: int) -> tuple[float, ...]:
        digest = hashlib.blake2b(struct.pack("<QQ", self._seed, position), digest_size=8).digest()
        return (*self._filters, *struct.unpack("<II", digest))


def _add(logits: torch.Tensor, ids: torch.Tensor, amounts: torch.Tensor) -> None:
    logits.index_add_(0, ids.to(logits.device), amounts.to(logits.device))


def allowed_tokens(mask: bytes, vocabulary: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(mask, np.uint8), count=vocabulary, bitorder="little").view(np.bool_)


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
    settings = np.array([sampler.draw_settings(len(tokens)) for sampler, tokens in rows], dtype=np.float64)
    chosen: list[protocol.Token | None] = []
    for row, token in enumerate(backend.draw(logits, torch.from_numpy(settings))):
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
    described = protocol.Token(id=token, logprob=logprobs[token].item())
    if top_n:
        top = logprobs.topk(min(top_n, len(logprobs)))
        for other, logprob in zip(top.indices.tolist(), top.values.tolist(), strict=True):
            if logprob > -torch.inf:
                described.top_ids.append(other)
                described.top_logprobs.append(logprob)
    return described
