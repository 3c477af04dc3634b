"""The chunked gated delta rule of flash-linear-attention, which the extra `shardline[fla]` installs."""

from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.triton.card import Card
from shardline.backends.triton.outside.base import OutsideKernels
from shardline.backends.triton.recurrent import Recurrence
from shardline.backends.triton.store import Store
from shardline.graph.cache import RECURRENT
from shardline.graph.nodes import Node, Recur


class FlaDeltaRule(OutsideKernels):
    """It calls fla once for each prompt chunk. Decode tokens stay with our kernel."""

    name = "fla"
    op = Recur.op

    @staticmethod
    def is_available(card: Card) -> bool:
        return not card.interpreted and find_spec("fla") is not None

    @staticmethod
    def serves(node: Node, store: Store) -> bool:
        return isinstance(node, Recur) and store.dtype.itemsize == 2

    def recur_over_prompts(self, recurrence: Recurrence) -> None:
        if self.is_large(len(recurrence.qkv)):
            self.queue.call(self._recur_over_chunks, recurrence)
        else:
            super().recur_over_prompts(recurrence)

    def _recur_over_chunks(self, recurrence: Recurrence) -> None:
        out, qkv, gates, rates, offsets, states, share, *_ = recurrence
        _, heads, key_dim, value_dim = states.shape
        key_head = (torch.arange(heads, device=qkv.device) + share.skipped) // share.group
        widths = [len(share.key_values) * key_dim] * 2 + [heads * value_dim]
        for slot, start, count, first_row in self.step.sent_spans.tolist():
            if count == 1:
                continue
            rows = slice(first_row, first_row + count)
            # Each becomes `[1, tokens, heads, dim]`.
            q, k, v = qkv[None, rows].split(widths, dim=2)
            q, k = (each.unflatten(2, (-1, key_dim)).index_select(2, key_head) for each in (q, k))
            v = v.unflatten(2, (heads, value_dim)).contiguous()
            b, a = gates[None, rows].float().chunk(2, dim=2)
            block = self.step.block_tables[RECURRENT][slot, :1].long()
            # With a state of zeros in place of none, one compiled kernel serves every chunk.
            state = states[block] if start else states.new_zeros(1, *states.shape[1:])
            result, state = delta_rule(q, k, v, -rates * functional.softplus(a + offsets), b.sigmoid(), state)
            out[rows] = result[0].flatten(1)
            states.index_copy_(0, block, state)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decays: Tensor, strengths: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """`decays` are logarithms. Gives the results, and the last state."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    result, last = chunk_gated_delta_rule(
        q, k, v, decays, strengths, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    return result, last
