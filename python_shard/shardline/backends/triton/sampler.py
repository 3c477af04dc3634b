"""Samples on the device, so that the host never waits for logits. Tokens are read after the step has run."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.host_sampler import NO_TOKEN, apply_min_p, token_message
from shardline.backends.triton.card import tile_of
from shardline.backends.triton.kernels import sampling
from shardline.backends.triton.queue import Queue
from shardline.graph.sampling import Sampled, SampleRow, SamplingParams, TokenIndexes, Tokens
from shardline.progress import PROGRESS
from shardline.proto import shard_pb2 as protocol

# A row's settings, as `kernels/sampling.py` reads them.
SETTINGS = np.dtype(
    [(name, "f4") for name in ("temperature", "top_p", "typical_p", "repetition", "frequency", "presence")]
    + [("top_k", "u4"), ("noise_keys", "V8")]
    + [(name, "i4") for name in ("slot", "penalised", "count", "mask")]
)
# A token's count is `SEEN` if it has occurred at all, plus `COUNTED` for each time since `count_from`.
SEEN, COUNTED = 1, 2
NO_MASK = -1
# Min-p makes a few copies of the rows that it filters together, which must fit in the card's slack.
MAX_MIN_P_ROWS = 32


class DeviceSampler:
    is_asynchronous = True

    def __init__(self, queue: Queue, vocabulary: int, last_sampled: Tensor, ranks: int = 1) -> None:
        self._queue = queue
        self._vocabulary = vocabulary
        self.last_sampled: Tensor | None = last_sampled
        self._ranks = ranks
        # `[slots, vocabulary]`, for the penalties. The sampling kernel adds each new token.
        self._counts = queue.empty(len(last_sampled), vocabulary, dtype=torch.int32)
        # `[slots]`: the settings that stay the same from step to step, and where counting starts.
        self._settings = np.zeros(len(last_sampled), SETTINGS)
        self._count_from = np.zeros(len(last_sampled), np.int64)
        # These slots need more than the kernels do: log-probabilities, a bias, or min-p.
        self._unusual_slots: set[int] = set()

    def admit(self, slot: int, params: SamplingParams, tokens: Tokens) -> None:
        floats = (params.temperature, params.top_p, params.typical_p)
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        self._settings[slot] = (*floats, *penalties, params.top_k, b"", slot, params.is_penalised, 0, NO_MASK)
        self._count_from[slot] = params.count_from
        self._unusual_slots.discard(slot)
        if params.logprobs != protocol.Sampling.NONE or params.logit_bias or params.min_p:
            self._unusual_slots.add(slot)
        if params.is_penalised:
            seen, which = np.unique(tokens, return_inverse=True)
            counts = SEEN + COUNTED * np.bincount(which[params.count_from :], minlength=len(seen))
            ids, values = self._queue.send(np.stack([seen, counts]).astype(np.int32))
            self._counts[slot].zero_().index_copy_(0, ids.long(), values)

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> Callable[[], list[Sampled]]:
        unusual = {
            index: row
            for index, row in enumerate(rows)
            if row.slot in self._unusual_slots or row.allowed or row.banned is not None
        }
        raw = [index for index, row in unusual.items() if row.params.logprobs == protocol.Sampling.RAW]
        processed = [i for i, row in unusual.items() if row.params.logprobs == protocol.Sampling.PROCESSED]
        raw_logprobs = self._logprobs(logits, raw) if raw else None
        tokens = self._sample_tokens(logits, self._adjust(logits, self._settings_of(rows), unusual))
        reports = []
        for indexes, known in ((raw, raw_logprobs), (processed, None)):
            if indexes:
                on_device, logprobs = known or self._logprobs(logits, indexes)
                top_ns = [rows[index].params.top_n for index in indexes]
                reports.append((indexes, self._report(logprobs, tokens.index_select(0, on_device), top_ns)))
        fetched = self._queue.fetch(tokens)

        def read() -> list[Sampled]:
            sampled: list[Sampled] = [None if token == NO_TOKEN else token for token in fetched.tolist()]
            for indexes, report in reports:
                for index, described in zip(indexes, report(), strict=True):
                    sampled[index] = None if sampled[index] is None else described
            return sampled

        return read

    def score(self, logits: Tensor, tokens: Tokens, top_n: int) -> Callable[[], list[protocol.Token]]:
        return self._report(logits.log_softmax(1), self._queue.send(tokens), [top_n] * len(tokens))

    def fence(self) -> Callable[[], object]:
        wait_for_device = self._queue.mark()

        def wait() -> None:
            # NCCL's calls only queue their work, so this is where a rank really waits for the others.
            with PROGRESS.waiting_for_ranks() if self._ranks > 1 else nullcontext():
                wait_for_device()
            PROGRESS.count += 1

        return wait

    def _settings_of(self, rows: Sequence[SampleRow]) -> NDArray[np.void]:
        slots = np.array([row.slot for row in rows])
        positions = [row.position for row in rows]
        keys = [row.params.noise_keys(row.position) for row in rows]
        table = self._settings.take(slots)
        table["noise_keys"] = np.frombuffer(b"".join(keys), "V8")
        table["count"] = COUNTED * (self._count_from[slots] <= positions)
        return table

    def _adjust(self, logits: Tensor, table: NDArray[np.void], rows: Mapping[int, SampleRow]) -> Tensor:
        """Applies penalties, masks, biases, bans and min-p, and gives `table` on the device.

        `rows` has, by index, those that may need any of the last four.
        """
        mask_bytes = ceil_div(self._vocabulary, 32) * 4
        masks: list[bytes] = []
        for index, row in rows.items():
            if row.allowed:
                table["mask"][index] = len(masks)
                masks.append(row.allowed[:mask_bytes].ljust(mask_bytes, b"\0"))
        settings = self._queue.send(table.view(np.int32))
        if masks or table["penalised"].any():
            self._apply_penalties_and_masks(logits, settings, np.frombuffer(b"".join(masks), np.int32))
        self._apply_biases(logits, rows)
        bans = [i * self._vocabulary + row.banned for i, row in rows.items() if row.banned is not None]
        if any(map(len, bans)):
            logits.view(-1).index_fill_(0, self._send_indexes(np.concatenate(bans)), -torch.inf)
        self._apply_min_p(logits, rows, settings)
        return settings

    def _apply_penalties_and_masks(self, logits: Tensor, settings: Tensor, masks: NDArray[np.int32]) -> None:
        _, columns = self._queue.card.row_tile(self._vocabulary)
        grid = (len(logits), ceil_div(self._vocabulary, columns))
        # Without masks none is read, but the kernel needs something to point at.
        bits = self._queue.send(masks) if len(masks) else settings
        self._queue.launch(
            sampling.adjust, grid, logits, settings, self._counts, bits, self._vocabulary, columns
        )

    def _apply_biases(self, logits: Tensor, rows: Mapping[int, SampleRow]) -> None:
        """The biases go to the device a vocabulary's worth at a time, which bounds their memory."""
        offsets: list[TokenIndexes] = []
        amounts: list[NDArray[np.float32]] = []
        gathered = 0
        biases = [(index, row.params.logit_bias) for index, row in rows.items() if row.params.logit_bias]
        for index, bias in biases:
            offsets.append(index * self._vocabulary + bias.ids.astype(np.int64))
            amounts.append(bias.amounts)
            gathered += len(bias.ids)
            if gathered >= self._vocabulary or index == biases[-1][0]:
                sent = self._queue.send(np.concatenate(amounts).view(np.int32)).view(torch.float32)
                logits.view(-1).index_add_(0, self._send_indexes(np.concatenate(offsets)), sent)
                offsets, amounts, gathered = [], [], 0

    def _apply_min_p(self, logits: Tensor, rows: Mapping[int, SampleRow], settings: Tensor) -> None:
        """Rows with the same settings, as most have, are filtered together."""
        alike: defaultdict[tuple[float, int, float], list[int]] = defaultdict(list)
        for index, row in rows.items():
            if row.params.min_p:
                alike[row.params.temperature, row.params.top_k, row.params.min_p].append(index)
        for (temperature, top_k, min_p), indexes in alike.items():
            for on_device in self._send_indexes(np.array(indexes, np.int64)).split(MAX_MIN_P_ROWS):
                some = logits.index_select(0, on_device)
                kept_mass = apply_min_p(some, temperature, top_k, min_p)
                logits.index_copy_(0, on_device, some)
                top_p = settings.view(torch.float32).view(len(logits), -1)[:, sampling.TOP_P.value]
                top_p.index_copy_(0, on_device, top_p.index_select(0, on_device) / kept_mass)

    def _sample_tokens(self, logits: Tensor, settings: Tensor) -> Tensor:
        tokens = self._queue.empty(len(logits), dtype=torch.int32)
        self._queue.launch(
            sampling.sample,
            (len(logits),),
            *(tokens, logits, settings, self._counts, self.last_sampled, self._vocabulary),
            TILE=min(tile_of(self._vocabulary), 4096 * self._queue.card.stretch),
            num_warps=16,
            maxnreg=128,
        )
        return tokens

    def _send_indexes(self, indexes: TokenIndexes) -> Tensor:
        return self._queue.send(indexes.view(np.int32)).view(torch.int64)

    def _logprobs(self, logits: Tensor, indexes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Gives the indexes on the device, and those rows' log-probabilities."""
        on_device = self._queue.send(np.array(indexes, np.int32))
        rows = logits if len(indexes) == len(logits) else logits.index_select(0, on_device)
        return on_device, rows.log_softmax(1)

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
                token_message(max(0, ids[row]), values[row], top_ids[row][:top_n], top_logprobs[row][:top_n])
                for row, top_n in enumerate(top_ns)
            ]

        return read
