"""Pools an embedding model's or a reranker's last hidden states into one result for each sequence.

Sums take their rows in order, in float64, so a result does not depend on how its sequence was chunked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardline.engine.slot import Placed, Slot
from shardline.engine.validation import NOT_FINITE, BadEntry
from shardline.graph.inputs import StepInput, StepInputs
from shardline.models.pooling import Pooling
from shardline.proto import shard_pb2 as protocol

Floats = NDArray[np.float64]


@dataclass
class Pooled:
    """What has been gathered of one sequence."""

    pool_from: int
    by_mode: dict[str, Floats] = field(default_factory=dict)
    # The next position that it needs.
    done: int = 0


class Pooler:
    def __init__(self, pooling: Pooling, sequences: int) -> None:
        self._pooling = pooling
        self._layers = [
            ([vector.load().double().numpy() for vector in layer.vectors], layer.has_tanh)
            for layer in pooling.layers
        ]
        self._sequences: dict[int, Pooled] = {}
        # `[sequences]`: each one's length, and where its second text begins.
        self._lengths, self._seconds = np.zeros((2, sequences), np.int32)

    def admit(self, slot: Slot, admission: protocol.Admission) -> None:
        self._sequences[slot.number] = Pooled(min(admission.pool_from, slot.length - 1))
        self._lengths[slot.number] = slot.length
        self._seconds[slot.number] = admission.second_from or slot.length

    def place(self, placed: Placed) -> None:
        message, pooled = self._pooling.message, self._sequences[placed.slot.number]
        if placed.samples or placed.slot.scored:
            raise BadEntry("this model embeds or reranks, and neither samples nor scores tokens")
        if message.two_way and placed.count != placed.slot.length:
            raise BadEntry("this model attends both ways, so an entry must hold the whole sequence")
        if placed.start != pooled.done and not message.skips_prefixes:
            raise BadEntry(f"this model pools all tokens, so the entry must start at {pooled.done}")
        pooled.done = placed.start + placed.count

    def write(self, inputs: StepInputs, slots: NDArray[np.int32]) -> None:
        if self._pooling.message.two_way:
            positions, ahead, types = (
                inputs.named[name].numpy()[: len(slots), 0]
                for name in (StepInput.POSITIONS, StepInput.AHEAD, StepInput.TOKEN_TYPES)
            )
            ahead[:] = self._lengths[slots] - 1 - positions
            types[:] = positions >= self._seconds[slots]

    def forget(self, slot_number: int) -> None:
        self._sequences.pop(slot_number, None)

    def wanted(self, placed: Placed) -> range:
        """Gives the positions of the entry whose states count."""
        first, length = self._sequences[placed.slot.number].pool_from, placed.slot.length
        counted = range(first, length)
        if not self._pooling.needs_every_token:
            counted = counted[:1] if self._pooling.modes == ["cls"] else counted[-1:]
        return range(max(counted.start, placed.start), min(counted.stop, placed.start + placed.count))

    def take(self, batch: Sequence[Placed], states: NDArray[np.float32]) -> None:
        """`states` has a row for each wanted position, entry after entry."""
        done = 0
        for placed in batch:
            positions, pooled = self.wanted(placed), self._sequences[placed.slot.number]
            for mode in self._pooling.modes if positions else ():
                pooled.by_mode[mode] = _gathered(
                    mode, pooled.by_mode.get(mode), states[done:][: len(positions)], positions
                )
            done += len(positions)
            if placed.start + placed.count == placed.slot.length:
                result = self._result(pooled, range(pooled.pool_from, placed.slot.length))
                if np.isfinite(result).all():
                    placed.outcome.pooled.extend(result.tolist())
                else:
                    placed.outcome.error = NOT_FINITE

    def _result(self, pooled: Pooled, counted: range) -> Floats:
        divisors = {
            "mean": len(counted),
            "mean_sqrt_len_tokens": len(counted) ** 0.5,
            "weightedmean": (counted.start + 1 + counted.stop) * len(counted) / 2,
        }
        x = np.concatenate([pooled.by_mode[mode] / divisors.get(mode, 1) for mode in self._pooling.modes])
        if answers := self._pooling.answer_ids:
            return np.array([x[answers[0]] - x[answers[1:]].sum()])
        for (weight, *bias), has_tanh in self._layers:
            x = weight.reshape(-1, len(x)) @ x + sum(bias)
            x = np.tanh(x) if has_tanh else x
        return x


def _gathered(mode: str, earlier: Floats | None, states: NDArray[np.float32], positions: range) -> Floats:
    rows = states.astype(np.float64)
    if mode == "weightedmean":
        rows *= np.arange(positions.start + 1, positions.stop + 1)[:, None]
    rows = rows if earlier is None else np.vstack([earlier, rows])
    if mode in ("cls", "lasttoken"):
        return np.array(rows[0 if mode == "cls" else -1])
    return np.asarray(rows.max(0) if mode == "max" else rows.sum(0))
