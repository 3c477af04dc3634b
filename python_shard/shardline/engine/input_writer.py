"""Writes a step's sequences into the runner's inputs. numpy's indexing costs a fraction of torch's."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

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

    def write_batch(self, plain: Sequence[Slot], batch: Sequence[Placed]) -> int:
        """Writes the plain decodes and then the other entries, and gives the number of rows."""
        end_row = len(plain)
        if plain:
            self._write_plain_decodes(plain)
        for span, placed in enumerate(batch, len(plain)):
            end_row = self._write_span(span, placed)
        return end_row

    def slots_of_rows(self, spans: int) -> NDArray[np.int32]:
        """Gives each row's slot, once a batch of so many spans has been written."""
        return self._spans[:spans, 0].repeat(self._spans[:spans, 2])

    def _write_plain_decodes(self, slots: Sequence[Slot]) -> None:
        spans = self._spans[: len(slots)]
        spans[:, 0] = [slot.number for slot in slots]
        spans[:, 1] = [slot.length - 1 for slot in slots]
        spans[:, 2] = 1
        self._positions[: len(slots)] = spans[:, 1]
        if self._tokens_stay_on_device:
            self._token_ids[: len(slots)] = last_sampled_by(spans[:, 0])
        else:
            self._token_ids[: len(slots)] = [slot.all_tokens[slot.length - 1] for slot in slots]

    def _write_span(self, span: int, placed: Placed) -> int:
        """Writes the entry's known tokens, then its draft tokens, and gives the row after them."""
        slot, row, start, known = placed.slot, placed.first_row, placed.start, placed.count
        count = known + len(placed.drafts)
        positions = self._all_positions[start : start + count]
        self._spans[span] = (slot.number, start, count)
        self._positions[row : row + count] = positions
        self._token_ids[row : row + known] = slot.all_tokens[start : start + known]
        if self._tokens_stay_on_device and start + known == slot.length > slot.admitted:
            self._token_ids[placed.last_known_row] = last_sampled_by(slot.number)
        if placed.drafts:
            self._token_ids[row + known : row + count] = placed.drafts
        if self._has_rotary_limit:
            self._rotary_lengths[row : row + count] = np.maximum(positions + 1, slot.rotary_length)
        return row + count

    def write_logits_indices(self, rows: Sequence[int]) -> None:
        self._logits_indices[: len(rows)] = rows
