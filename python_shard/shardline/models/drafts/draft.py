"""What every kind of draft is to the memory plan and to the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shardline.arithmetic import ceil_div
from shardline.graph.cache import RECURRENT, CacheGroup, CacheSpec
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.proto import control_pb2 as control
from shardline.weights.handles import Vector, Weight

Proposer = control.Speculation.Proposer
# So many sequences get draft tokens in one step. With more, a step is hardly bound by memory any longer.
MAX_SEQUENCES = 16
# A draft catches up on a prompt in chunks of at most so many tokens.
MAX_TOKENS = 512


@dataclass(frozen=True)
class Clusters:
    """An assistant scores only the tokens of its best few clusters, and was trained for no others."""

    # `[vocabulary]`: the tokens, cluster after cluster.
    ordering: Vector
    count: int
    chosen: int


@dataclass(frozen=True)
class Draft:
    proposer: Proposer
    graph: Graph
    # These leave out any that it shares with the model.
    weights: Sequence[Weight]
    # It has no positions beyond these.
    context: int = 1 << 31
    # For each of its caches that is the model's, this gives the model's name for it.
    borrowed: Mapping[CacheSpec, CacheSpec] = field(default_factory=dict)
    clusters: Clusters | None = None
    # It works in the model's blocks, at up to so many positions before the model's own step.
    lag: int = 0

    @property
    def own_caches(self) -> list[CacheSpec]:
        return [cache for cache in self.graph.caches if cache not in self.borrowed]

    def capacity(self, of_model: Capacity) -> Capacity:
        sequences = min(of_model.sequences, MAX_SEQUENCES)
        # One that has no cache to fill takes one token of each sequence at a time.
        tokens = max(sequences, min(of_model.tokens, MAX_TOKENS)) if self.own_caches else sequences
        return Capacity(tokens, sequences, min(of_model.positions, self.context), min_logits_rows=1)

    def blocks(
        self, of_model: Mapping[CacheGroup, int], capacity: Capacity, block_size: int
    ) -> dict[CacheGroup, int]:
        """Gives its pools, for the model's. A draft model has block ids of its own, and keeps every token."""
        if self.proposer != Proposer.DRAFT_MODEL:
            return {group: of_model[group] for group in self.graph.groups}
        own = self.capacity(capacity)
        longest = ceil_div(own.positions, block_size)
        paged = min(
            own.sequences * longest, max(count for group, count in of_model.items() if group != RECURRENT)
        )
        return {group: 2 * own.sequences if group == RECURRENT else paged for group in self.graph.groups}
