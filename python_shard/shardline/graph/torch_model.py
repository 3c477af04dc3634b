"""What a model whose code is torch's needs from a runner, beyond `Ops`, and what it tells the memory plan."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from shardline.graph.attributes import RotaryLimit
from shardline.graph.inputs import StepInputs


@dataclass(frozen=True)
class OwnCache:
    """A cache that the model allocates for each sequence.

    The plan reserves blocks for it, which hold nothing.
    """

    token_bytes: int
    sequence_bytes: int
    # A forward pass holds so many more bytes for each position of the context.
    scratch_bytes: int


class TorchModel(ABC):
    rotary_limit: RotaryLimit | None
    own_cache: OwnCache | None
    # This says how it runs, for the log.
    method: str

    @abstractmethod
    def attach(self, inputs: StepInputs) -> None:
        """Gives the model the buffers that describe each step from now on."""

    @abstractmethod
    def forget(self, slot: int) -> None:
        """Frees what the model keeps for a sequence that has ended."""
