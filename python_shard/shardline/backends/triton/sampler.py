"""`engine.sampler` for a device that the host does not wait for. Tokens are read after the step has run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.reference.sampler import NO_TOKEN, apply_min_p
from shardline.backends.triton.backend import TritonBackend
from shardline.backends.triton.drawing import COUNTED, NO_MASK, SETTINGS, TOP_P_COLUMN, Drawing
from shardline.backends.triton.inputs import drawn_by, recall_tokens
from shardline.backends.triton.queue import Queue
from shardline.engine.bans import Ids
from shardline.engine.sampler import Sampler, Tokens, described, sample
from shardline.proto import shard_pb2 as protocol


@dataclass(slots=True)
class Row:
    slot: int
    sampler: Sampler
    # Of the token to be drawn.
    position: int
    allowed: bytes = b""
    banned: Ids | None = None


class DeviceSampler:
    """Its methods queue work, and give a call that may be made once that work is done."""

    def __init__(self, queue: Queue, vocabulary: int, last_drawn: Tensor) -> None:
        self._queue, self._vocabulary = queue, vocabulary
        self._drawing = Drawing(queue, vocabulary, last_drawn)

    def admit(self, slot: int, sampler: Sampler, tokens: Tokens) -> None:
        if sampler.is_penalised:
            self._drawing.count(slot, tokens, sampler.count_from)

    def sample(self, logits: Tensor, rows: Sequence[Row]) -> Callable[[], list[protocol.Token | None]]:
        raw, processed = (
            [at for at, row in enumerate(rows) if row.sampler.logprobs == kind]
            for kind in (protocol.Sampling.RAW, protocol.Sampling.PROCESSED)
        )
        raw_logprobs = self._logprobs(logits, raw) if raw else None
        tokens = self._drawing.draw(logits, self._adjust(logits, rows))
        reports = []
        for places, found in ((raw, raw_logprobs), (processed, None)):
            if places:
                index, logprobs = found or self._logprobs(logits, places)
                top_ns = [rows[at].sampler.top_n for at in places]
                reports.append((places, self._report(logprobs, tokens.index_select(0, index), top_ns)))
        fetched = self._queue.fetch(tokens)

        def read() -> list[protocol.Token | None]:
            reported = {
                at: token for places, report in reports for at, token in zip(places, report(), strict=True)
            }
            return [
                None if token == NO_TOKEN else reported[at] if at in reported else protocol.Token(id=token)
                for at, token in enumerate(fetched.tolist())
            ]

        return read

    def score(self, logits: Tensor, tokens: Tokens, top_n: int) -> Callable[[], list[protocol.Token]]:
        return self._report(logits.log_softmax(1), self._queue.send(tokens), [top_n] * len(tokens))

    def _adjust(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        """Applies penalties, masks, biases, bans and min-p, and gives the rows' settings."""
        mask_bytes = ceil_div(self._vocabulary, 32) * 4
        masks: list[bytes] = []
        fields = []
        for row in rows:
            sampler = row.sampler
            temperature, top_k, top_p, typical_p, *keys = sampler.draw_settings(row.position)
            if row.allowed:
                masks.append(row.allowed[:mask_bytes].ljust(mask_bytes, b"\0"))
            penalties = (sampler.repetition, sampler.frequency, sampler.presence)
            counting = (row.slot, sampler.is_penalised, COUNTED * (row.position >= sampler.count_from))
            mask = len(masks) - 1 if row.allowed else NO_MASK
            fields.append((temperature, top_p, typical_p, *penalties, top_k, *keys, *counting, mask))
        table = np.array(fields, SETTINGS)
        settings = self._queue.send(table.view(np.int32))
        if masks or table["penalised"].any():
            self._drawing.adjust(logits, settings, np.frombuffer(b"".join(masks), np.int32))
        self._apply_biases(logits, rows)
        bans = [at * self._vocabulary + row.banned for at, row in enumerate(rows) if row.banned is not None]
        if any(map(len, bans)):
            logits.view(-1).index_fill_(0, self._send_indexes(np.concatenate(bans)), -torch.inf)
        self._apply_min_p(logits, rows, settings)
        return settings

    def _apply_biases(self, logits: Tensor, rows: Sequence[Row]) -> None:
        """The biases go to the device a vocabulary's worth at a time, which bounds their memory."""
        places: list[Ids] = []
        amounts: list[NDArray[np.float32]] = []
        gathered = 0
        for at, row in enumerate(rows):
            if row.sampler.bias:
                own_ids, own_amounts = row.sampler.bias
                places.append(at * self._vocabulary + own_ids.numpy().astype(np.int64))
                amounts.append(own_amounts.numpy())
                gathered += len(own_ids)
            if gathered >= self._vocabulary or (gathered and at == len(rows) - 1):
                sent = self._queue.send(np.concatenate(amounts).view(np.int32)).view(torch.float32)
                logits.view(-1).index_add_(0, self._send_indexes(np.concatenate(places)), sent)
                places, amounts, gathered = [], [], 0

    def _apply_min_p(self, logits: Tensor, rows: Sequence[Row], settings: Tensor) -> None:
        """Rows with the same settings, as most have, are filtered together."""
        alike: defaultdict[tuple[float, int, float], list[int]] = defaultdict(list)
        for at, row in enumerate(rows):
            if row.sampler.min_p:
                temperature, top_k, *_ = row.sampler.draw_settings(row.position)
                alike[temperature, int(top_k), row.sampler.min_p].append(at)
        for filters, places in alike.items():
            index = self._send_indexes(np.array(places, np.int64))
            some = logits.index_select(0, index)
            kept = apply_min_p(some, *filters)
            logits.index_copy_(0, index, some)
            top_p = settings.view(torch.float32).view(len(rows), -1)[:, TOP_P_COLUMN]
            top_p.index_copy_(0, index, top_p.index_select(0, index) / kept)

    def _send_indexes(self, indexes: Ids) -> Tensor:
        return self._queue.send(indexes.view(np.int32)).view(torch.int64)

    def _logprobs(self, logits: Tensor, places: Sequence[int]) -> tuple[Tensor, Tensor]:
        index = self._queue.send(np.array(places, np.int32))
        return index, (logits if len(places) == len(logits) else logits.index_select(0, index)).log_softmax(1)

    def _report(
        self, logprobs: Tensor, tokens: Tensor, top_ns: Sequence[int]
    ) -> Callable[[], list[protocol.Token]]:
        own = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
        top = logprobs.topk(min(max(top_ns), self._vocabulary)) if any(top_ns) else ()
        fetched = [self._queue.fetch(each) for each in (tokens, own, *top)]

        def read() -> list[protocol.Token]:
            ids, values, *tops = (each.tolist() for each in fetched)
            top_logprobs, top_ids = tops or ([[]] * len(ids),) * 2
            return [
                described(max(0, ids[at]), values[at], top_ids[at][:top_n], top_logprobs[at][:top_n])
                for at, top_n in enumerate(top_ns)
            ]

        return read


def find_fault(backend: TritonBackend, vocabulary: int) -> str:
    """Compares the kernels with the host's sampler, on logits that are far from any tie."""
    queue = backend.queue
    history = np.arange(3, dtype=np.int32) % vocabulary
    kinds: Sequence[dict[str, Any]] = (
        {},
        {"temperature": 0.7, "top_k": 9, "top_p": 0.9},
        {"temperature": 2.0, "typical_p": 0.6, "repetition_penalty": 1.3, "presence_penalty": 0.4},
    )
    samplers = [
        Sampler(protocol.Sampling(seed=seed, logprobs=protocol.Sampling.PROCESSED, **kind))
        for seed, kind in enumerate(kinds)
    ]
    seeded = torch.Generator().manual_seed(0)
    logits = torch.randn(len(kinds), vocabulary, generator=seeded)
    logits[:, :: max(1, vocabulary // 20)] += 40
    logits = logits.to(queue.device)
    masks = [b"\xfe" * ceil_div(vocabulary, 8) * (vocabulary > 1), b"", b""]
    expected = sample(backend, logits.clone(), [(sampler, history) for sampler in samplers], masks)
    last_drawn = queue.empty(len(kinds), dtype=torch.int32)
    device_sampler = DeviceSampler(queue, vocabulary, last_drawn)
    for slot, sampler in enumerate(samplers):
        device_sampler.admit(slot, sampler, history)
    read = device_sampler.sample(logits, [Row(at, samplers[at], len(history), masks[at]) for at in range(3)])
    recalled = queue.send(np.array([drawn_by(slot) for slot in range(len(kinds))], np.int32))
    recall_tokens(queue, recalled, last_drawn)
    queue.mark()()
    for found, again, wanted in zip(read(), recalled.tolist(), expected, strict=True):
        if not (
            found and wanted and found.id == again == wanted.id and abs(found.logprob - wanted.logprob) < 1e-3
        ):
            return "it draws other tokens than the reference"
    return ""
