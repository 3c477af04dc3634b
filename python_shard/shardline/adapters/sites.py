"""The adapters' pass: each matmul or look-up that some adapter changes is followed by an `Adapt` node.

The graph then has one site for each, and a row's adapter is data. So no family changes, and steps with any
mix of adapters are replayed alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from shardline.adapters.files import Adapter
from shardline.adapters.parts import Cut, cut
from shardline.adapters.tables import HIDDEN_LOGIT
from shardline.adapters.targets import Kind, Target
from shardline.graph import nodes
from shardline.graph.adapter_parts import RECORD_FIELDS
from shardline.graph.attributes import AdapterSite
from shardline.graph.graph import EntryPoint, Graph
from shardline.graph.inputs import Rows
from shardline.graph.nodes import AdaptedScratch, Node, TensorSpec, Value
from shardline.graph.trace import Tracer
from shardline.proto import control_pb2 as control
from shardline.weights.handles import Buffer

# A slot has at least the room that the self-test's adapter needs.
MIN_ELEMENTS, MIN_PARTS = 1 << 16, 4
# The directory counts a slot's elements in int32.
MAX_ELEMENTS = (1 << 31) - 1
# A slot for adapters that are loaded at run time has room for so many trainable tokens.
SPARE_TOKENS = 64


@dataclass(frozen=True)
class Sites:
    # Each target's index is its site's number.
    targets: Sequence[Target]
    # These include the ones that have no site.
    all_targets: Sequence[Target]
    directory: Buffer
    pool: Buffer
    sizes: control.AdapterPool

    def cut_to_fit(self, adapter: Adapter) -> Cut:
        """Refuses an adapter that needs more than the slots were made for."""
        found, sizes = cut(adapter, self.all_targets), self.sizes
        hint = "List it in `--lora-adapters`, which makes room for it"
        if unplanned := found.names - set(sizes.targets):
            complaint = f"changes `{min(unplanned)}`, which only an adapter that is listed at the start can"
            raise adapter.problem("--lora-adapters", complaint, hint)
        if _added_tokens(found, self.all_targets) > sizes.added_tokens:
            raise adapter.problem("--lora-adapters", "adds tokens to the vocabulary", hint)
        if found.elements > sizes.elements or found.part_count > sizes.parts or found.rank > sizes.rank:
            complaint = "is larger than `--max-lora-rank` has made room for"
            raise adapter.problem("--max-lora-rank", complaint, f"Raise that flag. Or: {hint}")
        return found


def make_room(sizes: control.AdapterPool, adapter: Adapter, targets: Sequence[Target]) -> Cut:
    """Grows a slot until it holds this rank's share of the adapter."""
    found = cut(adapter, targets)
    if found.elements > MAX_ELEMENTS:
        raise adapter.problem("--lora-adapters", f"has more than {MAX_ELEMENTS} weights on one shard")
    _grow(sizes, found.elements, found.part_count, found.rank, found.names)
    sizes.added_tokens = max(sizes.added_tokens, _added_tokens(found, targets))
    return found


def make_room_for_any(sizes: control.AdapterPool, max_rank: int, targets: Sequence[Target]) -> None:
    """Grows a slot until it holds a pair of this rank, with DoRA, on every module but the routed experts."""
    elements = parts = widest = 0
    usual = [
        each for each in targets if not each.expert and each.kind in (Kind.MATMUL, Kind.EMBEDDING, Kind.HEAD)
    ]
    for target in usual:
        modules = len(list(groupby(shard.module for shard in target.origin.shards)))
        tokens = 0 if target.kind is Kind.MATMUL else SPARE_TOKENS
        elements += (modules * max_rank + tokens) * target.matrix.inputs + (
            max_rank + 2
        ) * target.matrix.outputs
        parts, widest = parts + modules + tokens, max(widest, modules)
    _grow(sizes, elements, parts, widest * max_rank, {name for target in usual for name in target.names})


def _grow(sizes: control.AdapterPool, elements: int, parts: int, rank: int, names: set[str]) -> None:
    sizes.elements = max(sizes.elements, MIN_ELEMENTS, elements + -elements % 32)
    sizes.parts = max(sizes.parts, MIN_PARTS, parts)
    sizes.rank = max(sizes.rank, rank)
    sizes.targets.extend(sorted(names - set(sizes.targets)))


def _added_tokens(found: Cut, targets: Sequence[Target]) -> int:
    heads = (target.origin.shards[0].size for target in targets if target.kind is Kind.HEAD)
    return max(0, found.vocabulary - next(heads, found.vocabulary))


def with_sites(graph: Graph, targets: Sequence[Target], sizes: control.AdapterPool) -> tuple[Graph, Sites]:
    names = set(sizes.targets)
    is_for_added = (Kind.ADDED_LOGITS, Kind.ADDED_MASK)
    chosen = [
        each
        for each in targets
        if each.names & names and (sizes.added_tokens or each.kind not in is_for_added)
    ]
    row = len(chosen) + 1 + RECORD_FIELDS * sizes.parts
    directory = Buffer((), (sizes.slots + 1) * row, rows=sizes.slots + 1, is_integer=True)
    pool = Buffer((), sizes.slots * sizes.elements, rows=sizes.slots)
    # A node's further sites follow its first.
    first_sites: dict[Node, AdapterSite] = {}
    for number, target in enumerate(chosen):
        first_sites.setdefault(target.node, AdapterSite(number, directory, pool, sizes.rank))

    ops = Tracer()
    slots = {Rows.TOKENS: ops.adapter_slots(sizes.slots)}
    hidden, logits = graph.entry_points["hidden"], graph.entry_points["logits"]
    hidden_nodes = [*ops.take_nodes(), *_adapted(hidden.nodes, first_sites, slots)]
    slots[Rows.LOGITS] = ops.select_rows(slots[Rows.TOKENS])
    logits_nodes, result = [*ops.take_nodes(), *_adapted(logits.nodes, first_sites, slots)], logits.result
    if sizes.added_tokens:
        head = next(target.node for target in chosen if target.kind is Kind.HEAD)
        assert isinstance(head, nodes.Linear)
        logits_nodes += _added_logits(logits, head, first_sites[head], slots[Rows.LOGITS], sizes.added_tokens)
        result = logits_nodes[-1].out.whole
    entry_points = {
        "hidden": EntryPoint(tuple(hidden_nodes), hidden.result),
        "logits": EntryPoint(tuple(logits_nodes), result),
    }
    return replace(graph, entry_points=entry_points), Sites(chosen, targets, directory, pool, sizes)  # type: ignore[arg-type]


def _adapted(
    given: Sequence[Node], sites: dict[Node, AdapterSite], slots: dict[Rows, Value]
) -> Iterator[Node]:
    for node in given:
        if node not in sites:
            yield node
            continue
        own_slots = slots[node.out.rows]
        if isinstance(node, nodes.MixExperts):
            copies = (
                replace(each) for each in (own_slots.tensor, node.scratch.gate_and_up, node.scratch.result)
            )
            experts = replace(node.experts, site=sites[node])
            yield replace(node, experts=experts, slots=own_slots, adapted=AdaptedScratch(*copies))
            continue
        # The `Adapt` takes over the node's tensor, so that no reader changes.
        base = replace(node, out=replace(node.out))
        x = node.x if isinstance(node, nodes.Linear) else None
        yield base
        yield nodes.Adapt(out=node.out, y=base.out.whole, x=x, slots=own_slots, site=sites[node])


def _added_logits(
    logits: EntryPoint, head: nodes.Linear, site: AdapterSite, slots: Value, count: int
) -> Iterator[Node]:
    """Every rank computes them all. They go through whatever follows the head, such as a soft cap."""

    def new() -> TensorSpec:
        return replace(head.out, width=count)

    def adapt(later: int, blank: float) -> Node:
        own_site = replace(site, number=site.number + later)
        return nodes.Adapt(out=new(), y=None, x=head.x, slots=slots, site=own_site, blank=blank)

    yield (last := adapt(1, 0.0))
    for node in logits.nodes[logits.nodes.index(head) + 1 :]:
        if isinstance(node, nodes.Scale | nodes.Activate):
            yield (last := replace(node, out=new(), x=last.out.whole))
    yield (mask := adapt(2, HIDDEN_LOGIT))
    yield (masked := nodes.Add(out=new(), a=last.out.whole, b=mask.out.whole))
    widened = replace(head.out, width=logits.result.width + count)
    yield nodes.Concatenate(out=widened, parts=(logits.result, masked.out.whole))
