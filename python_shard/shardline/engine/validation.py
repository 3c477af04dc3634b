"""Checks each entry of a step against `proto/shard.proto`, since any program may drive the shards."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

from shardline.arithmetic import ceil_div
from shardline.engine.slot import Placed, Slot
from shardline.graph.attributes import RotaryLimit
from shardline.graph.cache import RECURRENT, CacheGroup, CacheKind
from shardline.graph.inputs import Capacity
from shardline.graph.sampling import allowed_tokens
from shardline.proto import shard_pb2 as protocol

NOT_FINITE = "the model's logits are not finite; if its dtype is float16, try `--dtype bfloat16`"
NOTHING_ALLOWED = "`allowed` rules out every token"


class BadEntry(Exception):
    """Fails one sequence, and leaves the rest of the step to run."""


@dataclass(frozen=True)
class Validator:
    capacity: Capacity
    vocabulary: int
    block_size: int
    # How many blocks each group's pool has.
    blocks: Mapping[CacheGroup, int]
    rotary_limit: RotaryLimit | None
    keeps_own_cache: bool
    takes_adapters: bool
    takes_images: bool
    has_proposer: bool = False
    has_spare_states: bool = False

    def check_admission(self, entry: protocol.Entry, may_admit: bool) -> None:
        tokens = entry.admission.tokens
        if (allowed := entry.admission.sampling.allowed) and self.allows_nothing(allowed):
            raise BadEntry(NOTHING_ALLOWED)
        if not may_admit:
            raise BadEntry("only Prefill admits sequences")
        if entry.slot >= self.capacity.sequences:
            raise BadEntry(f"slot {entry.slot} is not below {self.capacity.sequences}")
        if not 0 < len(tokens) <= self.capacity.positions:
            raise BadEntry(f"a sequence has from 1 to {self.capacity.positions} tokens, not {len(tokens)}")
        if entry.start and self.keeps_own_cache:
            raise BadEntry("this model keeps each sequence's cache itself, so an admission starts at 0")
        if entry.admission.HasField("adapter") and not self.takes_adapters:
            raise BadEntry("this server has no adapters")
        if entry.admission.images and not self.takes_images:
            raise BadEntry("this model takes no images")
        self._check_token(max(chain(tokens, entry.admission.sampling.logit_bias)))

    def check_new_blocks(self, entry: protocol.Entry, slot: Slot) -> None:
        if len(entry.new_blocks) != len(self.blocks):
            raise BadEntry(f"`new_blocks` must have {len(self.blocks)} lists, one for each cache group")
        max_blocks = ceil_div(self.capacity.positions, self.block_size)
        for new, held, pool in zip(entry.new_blocks, slot.block_counts, self.blocks.values(), strict=True):
            if held + len(new.ids) > max_blocks or max(new.ids, default=0) >= pool:
                raise BadEntry(
                    f"`new_blocks` overfills the table, or names a block past the {pool} there are"
                )

    def check_mask(self, placed: Placed) -> None:
        if placed.mask_follows and (placed.allowed or placed.further or not placed.samples):
            raise BadEntry("`mask_follows` needs `sample`, and cannot go with `allowed` or `further`")
        if self.allows_nothing(placed.allowed):
            raise BadEntry(NOTHING_ALLOWED)

    def allows_nothing(self, mask: bytes) -> bool:
        return bool(mask) and not allowed_tokens(mask, self.vocabulary).any()

    def check_resumption(self, placed: Placed) -> None:
        """Checks an entry that samples from the logits which its slot has kept."""
        length = placed.slot.length
        does_more = placed.reserved_positions or placed.mask_follows or placed.copies_state
        if placed.start != length or not placed.samples or does_more:
            raise BadEntry(f"an entry with no positions can only `sample`, from `start` {length}")

    def check_lookahead(self, placed: Placed, spare_logits_rows: int) -> None:
        if placed.propose and (placed.drafts or placed.count != 1 or not self.has_proposer):
            raise BadEntry("`propose` needs a proposer in the shard and a `count` of 1, and no `guesses`")
        if placed.drafts or placed.propose:
            if RECURRENT in self.blocks and not self.has_spare_states:
                raise BadEntry("a model with recurrent layers takes no `guesses`")
            if not placed.samples:
                raise BadEntry("`guesses` need `sample`")
            if len(placed.drafts) + placed.propose > spare_logits_rows:
                raise BadEntry(f"the step samples and guesses more than {self.capacity.logits_rows} tokens")
            self._check_token(max(placed.drafts, default=0))
        saves_state = placed.entry.HasField("save_state")
        if placed.further and (
            placed.allowed or placed.drafts or placed.propose or saves_state or not placed.samples
        ):
            raise BadEntry(
                "`further` needs `sample`, and cannot go with `allowed`, `guesses` or `save_state`"
            )

    def check_snapshots(self, entry: protocol.Entry) -> None:
        for name in ("restore_state", "save_state"):
            if entry.HasField(name) and getattr(entry, name) >= (states := self.blocks.get(RECURRENT, 0)):
                raise BadEntry(f"`{name}` names a block past the {states} recurrent ones there are")

    def check_positions(self, placed: Placed, rows: int) -> None:
        """`rows` counts the entry's known tokens and its draft tokens."""
        slot = placed.slot
        known_end = placed.start + placed.count
        end = placed.start + rows + placed.further
        is_known = known_end == slot.length if placed.samples else known_end <= slot.length
        if not (is_known and placed.count) or end > self.capacity.positions:
            raise BadEntry(f"positions {placed.start} to {end} do not fit a sequence of {slot.length} tokens")
        if placed.first_row + rows > self.capacity.tokens:
            raise BadEntry(f"the step has more than {self.capacity.tokens} tokens")
        if end > slot.positions_held:
            self._check_blocks_hold(slot, end)
        limit = self.rotary_limit
        if limit and limit.recomputes and slot.rotary_length <= limit.tokens < end:
            raise BadEntry(f"a sequence that outgrows {limit.tokens} tokens must be admitted again")

    def plain_until(self, slot: Slot) -> int:
        """Gives the length up to which the slot's plain decode entries would pass all of these checks."""
        is_special = slot.bans or slot.allowed
        if is_special or self.rotary_limit or self.capacity.tokens < self.capacity.sequences:
            return 0
        return min(slot.positions_held, self.capacity.positions)

    def _check_blocks_hold(self, slot: Slot, positions: int) -> None:
        needed = ceil_div(positions, self.block_size)
        for group, held in zip(self.blocks, slot.block_counts, strict=True):
            if held < (1 if group.kind is CacheKind.RECURRENT else needed):
                raise BadEntry(f"{held} blocks do not hold {positions} tokens")
        slot.positions_held = needed * self.block_size

    def _check_token(self, token: int) -> None:
        if token >= self.vocabulary:
            raise BadEntry(f"token {token} is not below the vocabulary's {self.vocabulary}")
