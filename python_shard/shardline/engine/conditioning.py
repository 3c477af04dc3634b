"""What a sequence's rows depend on beside their tokens: an adapter, images, or an encoder's token types."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardline.adapters.slots import AdapterSlots
from shardline.engine.slot import Placed, Slot
from shardline.engine.validation import BadEntry
from shardline.graph.inputs import StepInput, StepInputs
from shardline.problems import Problem
from shardline.proto import shard_pb2 as protocol


class Conditioning(Protocol):
    """The first two may raise `BadEntry`, and then do on every rank."""

    def admit(self, slot: Slot, admission: protocol.Admission) -> None: ...

    def place(self, placed: Placed) -> None:
        """Is told of each entry that takes rows of the next step, other than a plain decode."""

    def write(self, inputs: StepInputs, slots: NDArray[np.int32]) -> None:
        """Completes the inputs of a forward pass. `slots` has each row's."""

    def forget(self, slot_number: int) -> None: ...


class Adapters:
    def __init__(self, adapter_slots: AdapterSlots, sequences: int) -> None:
        self._adapter_slots = adapter_slots
        # `[sequences]`: the slot of each sequence's adapter.
        self._chosen = np.zeros(sequences, np.int32)

    def admit(self, slot: Slot, admission: protocol.Admission) -> None:
        if admission.HasField("adapter"):
            try:
                in_use = set(self._chosen.tolist())
                self._chosen[slot.number] = self._adapter_slots.slot_of(admission.adapter, in_use)
            except Problem as problem:
                raise BadEntry(problem.message) from problem

    def place(self, placed: Placed) -> None:
        """An adapter holds for all of a sequence."""

    def write(self, inputs: StepInputs, slots: NDArray[np.int32]) -> None:
        inputs.named[StepInput.ADAPTER_SLOTS].numpy()[: len(slots), 0] = self._chosen[slots]

    def forget(self, slot_number: int) -> None:
        self._chosen[slot_number] = 0
