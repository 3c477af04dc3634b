"""Runs a step's flat batch through a transformers model, in one of four ways."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from shardline.graph.attributes import Scoring
from shardline.models.transformers.attention import IMPLEMENTATION
from shardline.models.transformers.proxies import Proxies, UsedDirectly
from shardline.models.transformers.rotary import LengthDependentRotaries

# Eager attention holds `[heads, tokens, positions]`, so a sequence with its own cache advances by this much.
CHUNK_TOKENS = 64
CACHE_NAMES = (*ALL_CACHE_NAMES, "past_key_values", "cache_params")


class Method(Enum):
    """The fastest comes first. Each value completes the log's "It runs"."""

    PAGED = "all sequences of a step at once, on our paged KV cache"
    CHUNKS = "one sequence at a time, each with a cache of transformers' own"
    TOKENS = "one token at a time, each sequence with a cache of transformers' own"
    RECOMPUTED = "each sequence from its start for every token, since it has no cache that is right"

    @property
    def attention(self) -> str:
        return IMPLEMENTATION if self is Method.PAGED else "eager"


class Span(NamedTuple):
    slot: int
    start: int
    tokens: int


@dataclass
class _Sequence:
    length: int = 0
    # This is the keyword argument that passes the cache.
    cache: dict[str, Any] = field(default_factory=dict)
    # These are only for `Method.RECOMPUTED`: the token ids so far, and their rows in each table.
    ids: Tensor | None = None
    embedded: dict[str, Tensor] = field(default_factory=dict)


class _BodyHasRun(Exception):
    """Ends the model's forward pass before the head, since few tokens need logits."""


class Forward:
    """`body` names the module whose first output is the hidden states that the head gets."""

    def __init__(self, proxies: Proxies, body: str, method: Method) -> None:
        self._proxies, self._model, self._method = proxies, proxies.model, method
        self._body = self._model.get_submodule(body)
        self._takes_positions = "position_ids" in inspect.signature(self._model.forward).parameters
        self.rotaries = LengthDependentRotaries(self._model)
        self.sequences: dict[int, _Sequence] = {}
        self.attention_calls = 0
        self._output: Any = None
        for module in self._model.modules():
            module.shardline_attend = self._attend

    @torch.no_grad()
    def hidden(self, ids: Tensor, spans: Sequence[Span], lengths: Tensor) -> Tensor:
        """Takes each token's id and rotary length, and gives `[tokens, hidden]`."""
        embedded = cache(self._proxies.compute.embed)
        positions = torch.cat([torch.arange(start, start + count) for _, start, count in spans]).to(
            ids.device
        )

        def run(rows: slice, **options: Any) -> Tensor:
            self.rotaries.lengths = lengths[rows]
            self.offer_rows(ids[rows], lambda name: embedded(name)[rows])
            if self._takes_positions:
                options["position_ids"] = positions[None, rows]
            return self._run_body(input_ids=ids[None, rows], **options)

        self.attention_calls = 0
        if self._method is Method.PAGED:
            return run(slice(None), use_cache=False)
        parts, row = [], 0
        for span in spans:
            sequence, end = self._sequence_of(span), row + span.tokens
            if self._method is Method.RECOMPUTED:
                new = {name: embedded(name)[row:end] for name in self._proxies.tables}
                parts.append(self._recompute(sequence, ids[row:end], new))
            else:
                at_once = CHUNK_TOKENS if self._method is Method.CHUNKS else 1
                for first in range(row, end, at_once):
                    parts.append(
                        run(slice(first, min(first + at_once, end)), use_cache=True, **sequence.cache)
                    )
                    sequence.cache = self._take_cache()
            row = end
        return torch.cat(parts)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """Runs the whole model with its body's result in place, since families differ in what follows."""
        output = copy.copy(self._output)
        if isinstance(output, tuple):
            output = (hidden[None], *output[1:])
        else:
            output[next(iter(output))] = hidden[None]
        self._body.forward = lambda *_, **__: output
        try:
            ids = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
            logits: Tensor = self._model(input_ids=ids, use_cache=False).logits[0]
        finally:
            del self._body.forward
        return logits

    def offer_rows(self, ids: Tensor, rows_of: Callable[[str], Tensor]) -> None:
        """A table's rows come from `Ops.embed`, which looks up only the step's tokens."""

        def look_up(name: str, asked: Tensor) -> Tensor:
            if asked.numel() != len(ids) or not torch.equal(asked.flatten(), ids):
                raise UsedDirectly(name)
            return rows_of(name).reshape(*asked.shape, -1).clone()

        self._proxies.look_up = look_up

    def _sequence_of(self, span: Span) -> _Sequence:
        if span.start == 0:
            self.sequences[span.slot] = _Sequence()
        sequence = self.sequences[span.slot]
        if sequence.length != span.start:
            raise RuntimeError(f"a sequence of {sequence.length} tokens cannot go on from {span.start}")
        sequence.length += span.tokens
        return sequence

    def _recompute(self, sequence: _Sequence, ids: Tensor, rows: dict[str, Tensor]) -> Tensor:
        if sequence.ids is None:
            sequence.ids, sequence.embedded = ids, rows
        else:
            sequence.ids = torch.cat([sequence.ids, ids])
            sequence.embedded = {name: torch.cat([sequence.embedded[name], rows[name]]) for name in rows}
        self.rotaries.lengths = None
        self.offer_rows(sequence.ids, sequence.embedded.__getitem__)
        return self._run_body(input_ids=sequence.ids[None], use_cache=False)[-len(ids) :]

    def _run_body(self, **arguments: Any) -> Tensor:
        def stop(_: object, __: object, output: Any) -> None:
            self._output = output
            raise _BodyHasRun

        try:
            with self._body.register_forward_hook(stop):
                self._model(**arguments)
        except _BodyHasRun:
            pass
        hidden: Tensor = self._output[0][0]
        return hidden

    def _take_cache(self) -> dict[str, Any]:
        """Takes it out of the latest output, which would keep it alive after its sequence has ended."""
        name = next(name for name in CACHE_NAMES if name in self._output)
        taken = {name: self._output[name]}
        self._output[name] = None
        return taken

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, scoring: Scoring) -> Tensor:
        self.attention_calls += 1
        return self._proxies.compute.attend(self.attention_calls - 1, q, k, v, window, scoring)
