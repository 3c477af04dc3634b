"""The tables that ops look a token's position up in."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shardline.graph.attributes import Alibi, Rotary
from shardline.graph.inputs import Capacity, StepInput, StepInputs


def follows_length(table: Rotary | Alibi) -> bool:
    """Such a table has a row for each token of the step, in place of one for each position."""
    return isinstance(table, Rotary) and table.limit is not None


def table_floats(table: Rotary | Alibi, capacity: Capacity) -> int:
    """A table that is refilled counts eight times, for the float64 values that lead to it."""
    return table.width * (8 * capacity.tokens if follows_length(table) else capacity.positions)


class PositionTables(dict[Rotary | Alibi, Tensor]):
    def __init__(self, tables: Sequence[Rotary | Alibi], inputs: StepInputs, device: torch.device) -> None:
        self._inputs, capacity = inputs, inputs.capacity
        self._refilled = [each for each in tables if isinstance(each, Rotary) and follows_length(each)]
        for each in tables:
            if follows_length(each):
                self[each] = torch.zeros(capacity.tokens, each.width, device=device)
            else:
                self[each] = each.table(capacity.positions).to(device)

    def refill(self, tokens: int) -> None:
        """Call it before each step."""
        for table, rows in self.rows_of_step(tokens):
            table.copy_(rows)

    def rows_of_step(self, tokens: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part of a table that this step changes, with its new values on the host."""
        for rotary in self._refilled if tokens else ():
            lengths, which = np.unique(self._inputs.rotary_lengths.numpy()[:tokens], return_inverse=True)
            frequencies = torch.stack([rotary.frequencies(length) for length in lengths.tolist()])
            # In float64, a row's result is the same wherever in the step it lies.
            angles = (self._inputs.named[StepInput.POSITIONS][:tokens] * frequencies[which]).double()
            rows = torch.cat([angles.cos(), angles.sin()], dim=1).float()
            yield self[rotary][:tokens], rows.mul_(rotary.magnitude)
