"""A step that has arrived on a stream, and the grammar masks that follow it there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue

from shardline.engine.masks import Masks
from shardline.proto import shard_pb2 as protocol


@dataclass(frozen=True)
class StreamEnd:
    steps: int
    refusal: str = ""


Replies = SimpleQueue[protocol.StepResult | StreamEnd]
# Waits until the thread that reads the stream has made this condition true.
WaitUntil = Callable[[Callable[[], bool]], None]


class Arrival(Masks):
    def __init__(self, step: protocol.Step, may_admit: bool, replies: Replies, wait_until: WaitUntil) -> None:
        self.step, self.may_admit, self.replies, self._wait_until = step, may_admit, replies, wait_until
        guided = [entry for entry in step.entries if entry.mask_follows or entry.allowed]
        self.lacks_masks = any(entry.mask_follows for entry in guided)
        # The step may turn out to have no draft tokens, and then it does not ask.
        self.lacks_draft_masks = any(entry.propose or entry.guesses for entry in guided)
        self._masks: Mapping[int, bytes] = {}
        self._draft_masks: Mapping[int, Sequence[bytes]] = {}

    def take(self, message: protocol.Step) -> None:
        """Takes a later message of its stream that has masks of either kind."""
        if message.HasField("masks"):
            self._masks, self.lacks_masks = message.masks.allowed, False
        if message.HasField("draft_masks"):
            self._draft_masks = {slot: run.allowed for slot, run in message.draft_masks.runs.items()}
            self.lacks_draft_masks = False

    def awaits(self, message: protocol.Step) -> bool:
        return (self.lacks_masks or not message.HasField("masks")) and (
            self.lacks_draft_masks or not message.HasField("draft_masks")
        )

    def for_next_tokens(self) -> Mapping[int, bytes]:
        self._wait_until(lambda: not self.lacks_masks)
        return self._masks

    def ask_after(self, drafts: Mapping[int, Sequence[int]]) -> None:
        by_slot = {slot: protocol.Drafts(tokens=tokens) for slot, tokens in drafts.items()}
        step = self.step
        self.replies.put(protocol.StepResult(generation=step.generation, number=step.number, drafts=by_slot))

    def after_drafts(self) -> Mapping[int, Sequence[bytes]]:
        self._wait_until(lambda: not self.lacks_draft_masks)
        return self._draft_masks
