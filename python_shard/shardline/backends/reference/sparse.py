"""Sparse attention's ops in plain torch, on one sequence's rows. A cache is `[blocks * entries, width]`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.reference.attention import MAX_ATTENTION_SCORES, Span
from shardline.graph.cache import EntryCache
from shardline.graph.nodes import AttendSparse, Pool, SelectEntries
from shardline.progress import PROGRESS


@dataclass(frozen=True)
class History:
    """The entries that some token of a span can see."""

    # `[entries]`: their numbers, which count up by one.
    numbers: Tensor
    # `[entries, width]`, in float32.
    entries: Tensor
    spec: EntryCache

    @staticmethod
    def after_writing(
        new: Tensor, spec: EntryCache, cache: Tensor, span: Span, block_table: Tensor, block_size: int
    ) -> "History":
        window, ratio = spec.group.window, spec.ratio
        oldest = max(0, span.start + 1 - window) // ratio if window else 0
        numbers = torch.arange(oldest, (span.start + span.tokens) // ratio)
        last_tokens = (numbers + 1) * ratio - 1
        blocks = block_table[last_tokens // block_size].long()
        places = (blocks * spec.entries_in(block_size) + last_tokens % block_size // ratio).to(cache.device)
        written = new[ratio - 1 - span.start % ratio :: ratio]
        if cache.dtype == torch.float8_e4m3fn:
            written = written.clamp(-torch.finfo(cache.dtype).max, torch.finfo(cache.dtype).max)
        cache[places[len(places) - len(written) :]] = written.to(cache.dtype)
        return History(numbers.to(cache.device), cache[places].float(), spec)

    def visible(self, positions: Tensor) -> Tensor:
        """Gives `[tokens, entries]`."""
        ends, window = positions[:, None] + 1, self.spec.group.window
        is_complete = self.numbers < ends // self.spec.ratio
        return is_complete & (self.numbers >= (ends - window) // self.spec.ratio) if window else is_complete


def pool(node: Pool, history: History, positions: range, biases: Tensor | None) -> Tensor:
    ratio, dim, rows = node.ratio, node.out.width, history.entries
    out = rows.new_zeros(len(positions), dim)
    for position in positions[ratio - 1 - positions.start % ratio :: ratio]:
        end = len(rows) - (positions.stop - position - 1)
        groups = min(node.halves, (position + 1) // ratio)
        members = rows[end - groups * ratio : end].unflatten(0, (groups, ratio))
        if biases is None:
            out[position - positions.start] = members[-1].mean(0)
            continue
        values, gates = members.chunk(2, dim=2)
        gates = gates + biases.view(ratio, -1)
        # The group before this one gives its first half, and this one its last.
        values, gates = (
            torch.cat([group.chunk(node.halves, 1)[at - groups] for at, group in enumerate(each)])
            for each in (values, gates)
        )
        out[position - positions.start] = (values * gates.softmax(0)).sum(0)
    return out


def select_entries(
    node: SelectEntries, history: History, positions: Tensor, q: Tensor, weights: Tensor | None
) -> Tensor:
    queries, ratio = q.float().unflatten(1, (-1, node.cache.width)), node.cache.ratio
    beyond, lists = 1 << 30, []
    for rows in _a_few_rows(len(q), queries.shape[1] * len(history.entries)):
        scores = (queries[rows] @ history.entries.T).relu_()  # [tokens, heads, entries]
        merits = (scores if weights is None else scores * weights[rows, :, None]).sum(1)
        visible = history.visible(positions[rows])
        best = merits.masked_fill(~visible, -torch.inf).argsort(dim=1, descending=True, stable=True)
        best = best[:, : node.count]
        listed = best.masked_fill(~visible.gather(1, best), beyond)
        if node.as_tokens:
            within, own = torch.arange(ratio, device=q.device), positions[rows, None]
            tail = (own + 1) // ratio * ratio + within[:-1]
            listed = torch.cat(
                [(listed[..., None] * ratio + within).flatten(1), tail.masked_fill(tail > own, beyond)], 1
            )
        listed = functional.pad(
            listed.sort(dim=1).values, (0, node.out.width - listed.shape[1]), value=beyond
        )
        lists.append(listed.masked_fill(listed >= beyond, -1).float())
    return torch.cat(lists)


def attend_sparse(
    node: AttendSparse,
    histories: Sequence[History],
    positions: Tensor,
    q: Tensor,
    selected: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """It scores every entry, and masks those that are not selected."""
    heads, kv_heads = len(node.heads.queries), len(node.heads.key_values)
    queries = q.float().unflatten(1, (heads, -1)).transpose(0, 1) * node.scoring.scale  # [heads, tokens, dim]
    entries = torch.cat([history.entries for history in histories])
    if node.latent:
        keys, values = entries, entries[:, : node.out.width // heads]
    else:
        kv_head = (torch.arange(heads, device=q.device) + node.heads.skipped) // node.heads.group
        keys, values = entries.unflatten(1, (2, kv_heads, -1)).permute(1, 2, 0, 3)[:, kv_head]
    results = []
    for rows in _a_few_rows(len(q), heads * len(entries)):
        masks = [history.visible(positions[rows]) for history in histories]
        if selected is not None:
            count, listed = masks[0].shape[1], selected[rows].long()
            places = torch.where((listed >= 0) & (listed < count), listed, count)
            masks[0] &= masks[0].new_zeros(len(listed), count + 1).scatter_(1, places, True)[:, :count]
        scores = (queries[:, rows] @ keys.mT).masked_fill_(~torch.cat(masks, dim=1), -torch.inf)
        # Without sinks, this one only keeps a row with no entries finite.
        sink = scores.new_full([heads], -1e30) if sinks is None else sinks
        scores = torch.cat([scores, sink[:, None, None].expand(-1, scores.shape[1], 1)], dim=2)
        results.append(scores.softmax(2)[:, :, :-1] @ values)
    return torch.cat(results, dim=1).transpose(0, 1).flatten(1)


def _a_few_rows(rows: int, scores_of_a_row: int) -> Iterator[slice]:
    at_once = max(1, MAX_ATTENTION_SCORES // max(1, scores_of_a_row))
    for first in range(0, rows, at_once):
        PROGRESS.count += 1
        yield slice(first, first + at_once)
