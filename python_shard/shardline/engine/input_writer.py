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
        self._spans = inputs.spans.numpy().reshape(-1)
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
        spans: list[int] = []
        # Decode tokens that only the device knows yet are written together: their rows, positions and ids.
        decoding: list[int] = []
        end_row = 0
        for placed in batch:
            slot, row, start = placed.slot, placed.first_row, placed.start
            count = placed.count + len(placed.drafts)
            end_row = row + count
            spans += (slot.number, start, count)
            is_last_sampled = start + placed.count == slot.length > slot.admitted
            ends_on_device = self._tokens_stay_on_device and is_last_sampled
            if ends_on_device and count == 1:
                decoding += (row, start, last_sampled_by(slot.number))
            else:
                self._write_span(placed, ends_on_device)
            if self._has_rotary_limit:
                lengths = self._all_positions[start : start + count] + 1
                self._rotary_lengths[row:end_row] = np.maximum(lengths, slot.rotary_length)
        self._spans[: len(spans)] = spans
        if decoding:
            rows, positions, ids = np.array(decoding, np.int32).reshape(-1, 3).T
            self._positions[rows] = positions
            self._token_ids[rows] = ids
        return end_row

    def _write_span(self, placed: Placed, ends_on_device: bool) -> None:
        row, start, known = placed.first_row, placed.start, placed.count
        count = known + len(placed.drafts)
        self._positions[row : row + count] = self._all_positions[start : start + count]
        self._token_ids[row : row + known] = placed.slot.tokens[start : start + known]
        if ends_on_device:
            self._token_ids[placed.last_known_row] = last_sampled_by(placed.slot.number)
        if placed.drafts:
            self._token_ids[row + known : row + count] = placed.drafts

    def write_logits_indices(self, rows: Sequence[int]) -> None:
        self._logits_indices[: len(rows)] = rows
