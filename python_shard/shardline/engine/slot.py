"""What a shard keeps of a sequence: nothing that the launcher could not send again."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from shardline.engine.bans import Bans
from shardline.graph.sampling import SampleRow, SamplingParams, Tokens
from shardline.proto import shard_pb2 as protocol


class Slot:
    def __init__(
        self, number: int, admission: protocol.Admission, context_length: int, cache_groups: int
    ) -> None:
        self.number = number
        self.length = len(admission.tokens)
        # So many first tokens are read from the host. An asynchronous sampler keeps a later one itself.
        self.admitted = self.length
        self.rotary_length = admission.rotary_length or self.length
        self.params = SamplingParams.of(admission.sampling)
        self.bans = Bans(admission.sampling) or None
        # This is its mask wherever an entry has none.
        self.allowed = admission.sampling.allowed
        # The positions whose tokens get their log-probabilities.
        self.scored = range(admission.score_from, min(admission.score_until, self.length))
        # Whether sampling has met logits that are not finite. Later steps may have been queued by then.
        self.failed = False
        # The `[1, vocabulary]` logits for its next token, if a step computed them and got no mask in time.
        self.kept_logits: Tensor | None = None
        # How much of each of its block tables is filled.
        self.block_counts = [0] * cache_groups
        # Its blocks are known to hold so many positions, which saves counting them in each step.
        self.positions_held = 0
        # There is space for one more token than can be computed, since the last one sampled never is.
        self.all_tokens = np.zeros(context_length + 1, dtype=np.int32)
        self.all_tokens[: self.length] = admission.tokens
        self.sample_row = SampleRow(number, self.params, self.all_tokens, self.length)
        # While it has at most so many tokens, a plain decode entry needs no further check.
        self.plain_until = 0
        # This is what its next entry is compared with, to tell whether that is a plain decode.
        self.plain_entry = protocol.Entry(slot=number, count=1, sample=True)

    @property
    def tokens(self) -> Tokens:
        return self.all_tokens[: self.length]


class PlainDecodes:
    """The entries that only compute the token which their slot sampled last, and sample the next.

    Most entries are such, and Python's time for each one bounds a GPU's speed at hundreds of streams. So they
    are kept in two lists, and handled in bulk. They take the first rows of a step and of its logits.
    """

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.outcomes: list[protocol.Outcome] = []

    def __len__(self) -> int:
        return len(self.slots)


class Placed:
    """An entry that has been given rows of the step. It copies the fields, which are slow to read."""

    def __init__(self, entry: protocol.Entry, slot: Slot, first_row: int, outcome: protocol.Outcome) -> None:
        self.entry = entry
        self.slot = slot
        self.first_row = first_row
        self.outcome = outcome
        self.start = entry.start
        self.count = entry.count
        self.samples = entry.sample
        # This is the entry's own mask, or the one that followed it.
        self.allowed = entry.allowed
        self.mask_follows = entry.mask_follows
        self.drafts = list(entry.guesses)
        self.propose = entry.propose
        # Under a grammar, these are the masks after its first so many draft tokens.
        self.draft_masks: Sequence[bytes] = ()
        # The spare recurrent blocks for the state after its last known token, and after each draft token.
        self.states: list[int] = []
        self.further = entry.further
        self.copies_state = entry.HasField("restore_state") or entry.HasField("save_state")

    @property
    def reserved_positions(self) -> int:
        """This is its lookahead."""
        return max(len(self.drafts), self.propose) + self.further

    @property
    def last_known_row(self) -> int:
        """The row of the last known token. Draft tokens take the rows after it."""
        return self.first_row + self.count - 1

    @property
    def end_row(self) -> int:
        return self.first_row + self.count + len(self.drafts)

    @property
    def is_guided(self) -> bool:
        return bool(self.allowed) or self.mask_follows

    @property
    def verifiable(self) -> int:
        """How many of its draft tokens can be accepted. The token after each needs its mask."""
        return min(len(self.drafts), len(self.draft_masks)) if self.is_guided else len(self.drafts)

    def mask_after(self, draft: int) -> bytes:
        """Gives the entry's own mask for the token after this draft token, or an empty one."""
        return self.draft_masks[draft] if draft < len(self.draft_masks) else b""
