"""Launches the planning of a step's attention, once for all the layers that are alike."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.card import AttentionTile, tile_of
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.kernels import attention_plan
from shardline.backends.triton.queue import Queue

NO_LIMIT = 1 << 30
# A program of the planner compares so many pairs of an item and a span.
PAIRS_AT_ONCE = 4096
# One compiled planner serves any batch size up to this.
MIN_SPANS = 512
# A mixed step seldom has more prompts than this.
LIKELY_PROMPTS = 8


@dataclass(frozen=True)
class PlanSettings:
    """`kernels/attention_plan.py` says how these are used."""

    tile: AttentionTile
    group: int
    window: int
    # The plan takes the spans that have so many tokens.
    counts: range
    covers: int
    spare: int
    min_share: int

    def max_items(self, tokens: int, spans: int) -> int:
        return tokens * self.group // self.tile.rows + spans + self.spare

    def likely_items(self, step: DeviceInputs) -> int:
        """This sizes the grid. A program without an item costs a little, and one may take several."""
        if self.counts.start > 1:
            return self.max_items(step.shape.tokens, min(step.max_spans, LIKELY_PROMPTS))
        tiles = step.max_spans * ceil_div(self.group, self.tile.rows)
        return self.spare + (min(tiles, 2 * self.spare) if step.shape.is_mixed else tiles)


@dataclass
class Plan:
    items: Tensor
    joins: Tensor
    totals: Tensor
    # This is the `DeviceInputs.number` that it was made for.
    step_number: int = -1


class Plans:
    def __init__(self, queue: Queue, step: DeviceInputs) -> None:
        self._queue = queue
        self._step = step
        self._plans: dict[PlanSettings, Plan] = {}

    def of(self, settings: PlanSettings) -> Plan:
        """Gives the current step's plan."""
        if settings not in self._plans:
            self._plans[settings] = self._allocate(settings)
        plan = self._plans[settings]
        if plan.step_number != self._step.number:
            plan.step_number = self._step.number
            self._launch(plan, settings)
        return plan

    def _allocate(self, settings: PlanSettings) -> Plan:
        """A plan outlasts the node that makes it, so its memory is not the queue's."""
        capacity = self._step.capacity
        item_words = (
            settings.max_items(capacity.tokens, capacity.sequences) * attention_plan.ITEM_FIELDS.value
        )
        zeros = partial(torch.zeros, dtype=torch.int32, device=self._queue.device)
        return Plan(items=zeros(item_words), joins=zeros(settings.spare), totals=zeros(2))

    def _launch(self, plan: Plan, settings: PlanSettings) -> None:
        step = self._step
        spans = tile_of(step.capacity.sequences, MIN_SPANS)
        at_once = max(1, PAIRS_AT_ONCE * self._queue.card.stretch // spans)
        self._queue.launch(
            attention_plan.plan_attention,
            (ceil_div(settings.max_items(step.shape.tokens, step.max_spans), at_once),),
            *(plan.items, plan.joins, plan.totals, step.spans, step.span_counts),
            *(settings.group, settings.window, settings.counts.start, settings.counts.stop - 1),
            *(settings.spare, settings.min_share),
            ROWS=settings.tile.rows,
            KEYS=settings.tile.keys,
            COVERS=settings.covers,
            SPANS=spans,
            AT_ONCE=at_once,
        )
