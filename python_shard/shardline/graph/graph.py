"""A model's nodes, by entry point, and the two ways in which a pass rewrites them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from shardline.graph.attributes import Alibi, Counting, GivenRows, Rotary, RotaryLimit
from shardline.graph.cache import RECURRENT, CacheGroup, CacheSpec
from shardline.graph.nodes import Attend, LookUp, Node, Rotate, TensorSpec, Value
from shardline.graph.ops import Model
from shardline.graph.torch_model import OwnCache, TorchModel

EntryName = Literal["hidden", "logits"]
Rewrite = Callable[[Node], Node]


@dataclass(frozen=True)
class EntryPoint:
    nodes: tuple[Node, ...]
    result: Value


@dataclass(frozen=True)
class EagerModel:
    """A model that does some of its work in torch, so that its own code must drive every step."""

    model: Model
    # The passes so far, which each node gets as the model makes it.
    rewrites: tuple[Rewrite, ...] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    # A step runs them in this order. `logits` can run again afterwards, for other rows.
    entry_points: Mapping[EntryName, EntryPoint]
    # The size of the tensor parallel group that it was built for.
    ranks: int
    # If this is set, the nodes only describe one rehearsed step, for planning and self-tests.
    eager: EagerModel | None = None

    @staticmethod
    def of_nodes(nodes: Sequence[Node], result: Value) -> "Graph":
        """Makes a graph of some part of a model on one rank, such as one layer."""
        return Graph({"hidden": EntryPoint(tuple(nodes), result)}, ranks=1)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(node for entry in self.entry_points.values() for node in entry.nodes)

    @property
    def logits(self) -> Value:
        return self.entry_points["logits"].result

    @property
    def vocabulary(self) -> int:
        return self.logits.width

    @property
    def torch_model(self) -> TorchModel | None:
        return self.eager.model if self.eager and isinstance(self.eager.model, TorchModel) else None

    @property
    def own_cache(self) -> OwnCache | None:
        return self.torch_model.own_cache if self.torch_model else None

    @cached_property
    def caches(self) -> list[CacheSpec]:
        return list(dict.fromkeys(cache for node in self.nodes for cache in node.caches))

    @cached_property
    def groups(self) -> list[CacheGroup]:
        """They come in the order of their first layers, but the recurrent group comes last."""
        if self.own_cache:
            return [CacheGroup(), RECURRENT]
        # The launcher counts a sequence's tokens in blocks, even if the layers keep only states.
        groups = dict.fromkeys(cache.group for cache in self.caches)
        if list(groups) == [RECURRENT]:
            return [CacheGroup(), RECURRENT]
        return sorted(groups, key=lambda group: group == RECURRENT)

    @cached_property
    def position_tables(self) -> list[Rotary | Alibi | GivenRows | Counting]:
        rotaries = [node.rotary for node in self.nodes if isinstance(node, Rotate)]
        alibis = [node.scoring.alibi for node in self.nodes if isinstance(node, Attend)]
        looked_up = [node.table for node in self.nodes if isinstance(node, LookUp)]
        return list(dict.fromkeys([*rotaries, *filter(None, alibis), *looked_up]))

    @property
    def rotary_limit(self) -> RotaryLimit | None:
        """A model has at most one."""
        if self.torch_model:
            return self.torch_model.rotary_limit
        limits = (each.limit for each in self.position_tables if isinstance(each, Rotary))
        return next(filter(None, limits), None)

    @cached_property
    def read_counts(self) -> Counter[TensorSpec]:
        """How often each tensor is read. Being an entry point's result counts as one read."""
        values = [value for node in self.nodes for value in node.inputs]
        values += [entry.result for entry in self.entry_points.values()]
        return Counter(value.tensor for value in values)

    def op_names(self) -> list[str]:
        return sorted({node.op for node in self.nodes if node.op})

    def map_nodes(self, rewrite: Rewrite) -> "Graph":
        """Applies a pass that looks at one node at a time. It holds for an eager model's steps too."""
        eager = self.eager and replace(self.eager, rewrites=(*self.eager.rewrites, rewrite))
        return replace(self._with_nodes(lambda nodes: map(rewrite, nodes)), eager=eager)

    def fused(self, fuse: Callable[[Sequence[Node]], Iterable[Node]]) -> "Graph":
        """Applies a pass that merges nodes of one entry point. An eager model's nodes cannot be merged."""
        return self if self.eager else self._with_nodes(fuse)

    def _with_nodes(self, change: Callable[[Sequence[Node]], Iterable[Node]]) -> "Graph":
        entry_points = {
            name: EntryPoint(tuple(change(entry.nodes)), entry.result)
            for name, entry in self.entry_points.items()
        }
        return replace(self, entry_points=entry_points)
