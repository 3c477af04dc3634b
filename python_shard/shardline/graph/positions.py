"""The tables that ops look a token up in: by its position, or by an index that the step brings."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shardline.graph.attributes import Alibi, Counting, GivenRows, Rotary
from shardline.graph.inputs import Capacity, StepInput, StepInputs

Table = Rotary | Alibi | GivenRows | Counting


def is_by_row(rotary: Rotary) -> bool:
    """Its table has a row for each token of the step, in place of one for each position."""
    return rotary.limit is not None or rotary.axes is not None


def table_floats(table: Table, capacity: Capacity) -> int:
    match table:
        case Counting():
            return table.rows
        case GivenRows():
            # The rows are gathered before they are copied into it.
            return 2 * table.width * (capacity.tokens + 1)
        case Rotary() if is_by_row(table):
            # It counts eight times, for the float64 values that lead to it.
            return 8 * table.width * capacity.tokens
    return table.width * capacity.positions


class PositionTables(dict[Table, Tensor]):
    def __init__(self, tables: Sequence[Table], inputs: StepInputs, device: torch.device) -> None:
        self._inputs, capacity = inputs, inputs.capacity
        self._by_row = [each for each in tables if isinstance(each, Rotary) and is_by_row(each)]
        self._given = [each for each in tables if isinstance(each, GivenRows)]
        for each in tables:
            if isinstance(each, Counting):
                self[each] = torch.arange(each.rows, dtype=torch.float32, device=device)[:, None]
            elif isinstance(each, GivenRows):
                self[each] = torch.zeros(capacity.tokens + 1, each.width, device=device)
                self[each][0, -1] = 1
            elif each in self._by_row:
                self[each] = torch.zeros(capacity.tokens, each.width, device=device)
            else:
                self[each] = each.table(capacity.positions).to(device)

    def refill(self, tokens: int) -> None:
        """Call it before each step."""
        for table, rows in self.rows_of_step(tokens):
            table.copy_(rows)

    def rows_of_step(self, tokens: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part of a table that this step changes, with its new values."""
        inputs = self._inputs
        for rotary in self._by_row if tokens else ():
            lengths, which = np.unique(inputs.rotary_lengths.numpy()[:tokens], return_inverse=True)
            frequencies = torch.stack([rotary.frequencies(length) for length in lengths.tolist()])
            positions = inputs.named[StepInput.POSITIONS][:tokens]
            if rotary.axes:
                positions = torch.from_numpy(inputs.axis_positions.numpy()[:tokens].take(rotary.axes, axis=1))
            # In float64, a row's result is the same wherever in the step it lies.
            angles = (positions * frequencies[which]).double()
            rows = torch.cat([angles.cos(), angles.sin()], dim=1).float()
            yield self[rotary][:tokens], rows.mul_(rotary.magnitude)
        if inputs.given is not None:
            yield from ((self[each][1 : 1 + len(inputs.given)], inputs.given) for each in self._given)
