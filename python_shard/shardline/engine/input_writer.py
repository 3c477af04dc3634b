"""Writes a step's sequences into the runner's inputs. numpy's indexing costs a fraction of torch's."""

from collections.abc import Sequence

import numpy as np

from shardline.engine.slot import Placed, Slot
from shardline.graph.cache import RECURRENT
from shardline.graph.inputs import StepInput, StepInputs, last_sampled_by
from shardline.proto import shard_pb2 as protocol


class InputWriter:
    def __init__(self, inputs: StepInputs, has_rotary_limit: bool, tokens_stay_on_device: bool) -> None:
        self._has_rotary_limit = has_rotary_limit
        self._tokens_stay_on_device = tokens_stay_on_device
        self._token_ids = inputs.named[StepInput.TOKEN_IDS].numpy()[:, 0]
        self._positions = inputs.named[StepInput.POSITIONS].numpy()[:, 0]
        self._logits_indices = inputs.named[StepInput.LOGITS_INDICES].numpy()[:, 0]
        self._rotary_lengths = inputs.rotary_lengths.numpy()
        self._spans = inputs.spans.numpy()
        self._block_tables = {group: table.numpy() for group, table in inputs.block_tables.items()}
        self._copied_blocks = inputs.copied_blocks.numpy()
        self._all_positions = np.arange(inputs.capacity.positions, dtype=np.int32)

    def reset_block_tables(self, slot_number: int) -> None:
        self._copied_blocks[slot_number] = 0

    def append_blocks(self, entry: protocol.Entry, slot: Slot) -> None:
        for index, (new, table) in enumerate(zip(entry.new_blocks, self._block_tables.values(), strict=True)):
            held = slot.block_counts[index]
            table[entry.slot, held : held + len(new.ids)] = new.ids
            slot.block_counts[index] += len(new.ids)

    def state_block(self, slot_number: int) -> int:
        """The block that holds this slot's recurrent state."""
        return int(self._block_tables[RECURRENT][slot_number, 0])

    def write_batch(self, batch: Sequence[Placed]) -> int:
        """Writes each entry's known tokens, then its draft tokens, and gives the number of rows."""
        end_row = 0
        for index, placed in enumerate(batch):
            entry, slot, row = placed.entry, placed.slot, placed.first_row
            start, known, drafts = entry.start, entry.count, entry.guesses
            count = known + len(drafts)
            end_row = row + count
            positions = self._all_positions[start : start + count]
            self._spans[index] = (entry.slot, start, count)
            self._positions[row:end_row] = positions
            self._token_ids[row : row + known] = slot.tokens[start : start + known]
            ends_with_sampled_token = slot.length > slot.admitted and start + known == slot.length
            if self._tokens_stay_on_device and ends_with_sampled_token:
                self._token_ids[placed.last_known_row] = last_sampled_by(entry.slot)
            if drafts:
                self._token_ids[row + known : end_row] = drafts
            if self._has_rotary_limit:
                self._rotary_lengths[row:end_row] = np.maximum(positions + 1, slot.rotary_length)
        return end_row

    def write_logits_indices(self, rows: Sequence[int]) -> None:
        self._logits_indices[: len(rows)] = rows
