"""The plan under `--offload`: the sizes of steps and the KV cache, and the tier of each group of weights."""

import os
import shutil
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch

from shardline.arithmetic import ceil_div
from shardline.backends.workspace import FLOAT_BYTES
from shardline.graph.backend import EXPERT_HOST_ROWS
from shardline.graph.graph import Graph
from shardline.graph.nodes import MixExperts, Route
from shardline.memory.plan import DEFAULT_SEQUENCES, Plan, PlanSettings, Rank, make_plan
from shardline.memory.speeds import Rates
from shardline.offload.pieces import CPU, DISK, EMBEDDING, RAM, groups_of, is_experts, offloaded_tables
from shardline.offload.store import DISK_HINT, file_name, folder_of
from shardline.problems import Problem, size_text
from shardline.proto import control_pb2 as control

# A read of the weights serves a whole step, so steps are as large as a third of the spare memory allows.
STEP_TOKENS = {
    "cpu": (2048, 1024, 512, 256, 128, 64, 32),
    "cuda": (8192, 4096, 2048, 1024, 512, 256, 128, 32),
}
# The expected speed assumes these bytes a second for PCIe 3, since the probe never opens a GPU.
LINK_RATE = 12e9
# It also assumes these for the memory of a modest GPU.
GPU_RATE = 300e9
# With less room than for so many steps' experts, a cache of them would drop each before its next use.
MIN_CACHED_STEPS = 1.5
# The buffers of experts that are computed on the CPU have about so many floats for each row and hidden unit.
EXPERT_HOST_FLOATS = 12
# This is an estimate of what a shard's CUDA libraries and context hold in RAM.
GPU_HOST_BYTES = 1 << 30


def place(settings: PlanSettings, ranks: Sequence[Rank]) -> Plan:
    """If the result does not fit, it is the smallest plan that there is."""
    # Larger batches would take memory from the weights.
    settings = replace(settings, sequences=settings.sequences or DEFAULT_SEQUENCES)
    groups = list(ranks[0].group_bytes(settings.dtype))
    on_cpu = settings.devices.kind == "cpu"
    bare = [replace(rank, offloaded=frozenset(groups)) for rank in ranks]
    steps = [settings.step_tokens] if settings.step_tokens else STEP_TOKENS[settings.devices.kind]
    *larger, floor = (make_plan(replace(settings, step_tokens=tokens), bare) for tokens in steps)
    if not floor.fits:
        return floor
    # A byte that keeps a recent expert saves more reads than one that keeps any other weight.
    caches_experts = on_cpu and not settings.runs_a_batch and any(map(is_experts, groups))
    allowed = floor.needed_bytes + (settings.budget - floor.needed_bytes) // (6 if caches_experts else 3)
    tokens, plan = steps[-1], floor
    for larger_tokens, larger_plan in zip(steps, larger, strict=False):
        if larger_plan.needed_bytes <= allowed:
            tokens, plan = larger_tokens, larger_plan
            break
    settings = replace(settings, step_tokens=tokens)
    if (
        not (on_cpu or settings.cache_tokens)
        and plan.planned_bytes > (plan.needed_bytes + settings.budget) // 2
    ):
        # On a CPU the cache keeps to a quarter of the budget. Here it would leave no memory for weights.
        settings = replace(settings, cache_tokens=max(plan.report.cache_tokens // 2, plan.min_tokens))
        plan = make_plan(settings, bare)
    if caches_experts and not settings.cache_tokens:
        context = plan.capacity.positions
        settings = replace(
            settings, cache_tokens=max(plan.report.cache_tokens // 4, context), context=context
        )
        plan = make_plan(settings, bare)
    settings = replace(settings, cache_tokens=plan.report.cache_tokens, context=plan.capacity.positions)

    sharers = ceil_div(len(ranks), len(settings.devices.gpu_bytes) or len(ranks))
    spare = settings.budget - plan.planned_bytes
    host_spare = settings.host_budget - host_bytes(settings, bare, plan)
    computes_experts = not on_cpu and _can_compute_on_cpu(ranks[0])
    if computes_experts:
        host_spare -= sum(map(_expert_host_bytes, ranks))
    tiers: dict[str, str] = {}
    cache_bytes = 0
    sizes = {group: [rank.group_bytes(settings.dtype)[group] for rank in ranks] for group in groups}
    experts = list(filter(is_experts, groups))
    for group, own in sizes.items():
        is_first = on_cpu and experts[:1] == [group]
        if is_first and _cache_helps(ranks[0], sum(sum(sizes[each]) for each in experts), spare):
            # All layers' experts take turns in what is left, since routers favour some over others.
            tiers |= dict.fromkeys(experts, DISK)
            cache_bytes, spare = spare, 0
        if group in tiers:
            continue
        if (size := sum(own) if on_cpu else sharers * max(own)) <= spare:
            spare -= size
        elif not on_cpu and group != EMBEDDING and sum(own) <= host_spare:
            tiers[group], host_spare = (
                CPU if computes_experts and is_experts(group) else RAM,
                host_spare - sum(own),
            )
        else:
            tiers[group] = DISK
    if not on_cpu and any(is_experts(group) and tier == DISK for group, tier in tiers.items()):
        cache_bytes = max(0, host_spare)
    plan = make_plan(settings, [replace(rank, offloaded=frozenset(tiers)) for rank in ranks])
    plan.report.placement.extend(_placement(settings, ranks, tiers))
    if cache_bytes:
        plan.report.placement.add(weights="the experts that were used last", tier=RAM, bytes=cache_bytes)
    if on_cpu:
        for rank in plan.report.ranks:
            rank.weight_bytes += cache_bytes // len(ranks)
        plan = replace(plan, planned_bytes=plan.planned_bytes + cache_bytes)
    return replace(plan, offloaded=tiers, expert_cache_bytes=cache_bytes // len(ranks))


def chosen_share(graph: Graph) -> float:
    """Gives the share of the routed experts that one token uses."""
    route = next((node for node in graph.nodes if isinstance(node, Route)), None)
    return route.routing.chosen / route.logits.width if route else 0


def bytes_a_token(graph: Graph, dtype: torch.dtype) -> float:
    """Gives the bytes of the matrices that one token reads."""
    return sum(
        sum(each.bytes(dtype) for each in group) * (chosen_share(graph) if is_experts(name) else 1)
        for name, group in groups_of(graph).items()
        if name != EMBEDDING
    )


def _cache_helps(rank: Rank, expert_bytes: int, spare: int) -> bool:
    return MIN_CACHED_STEPS * chosen_share(rank.graph) * expert_bytes <= spare < expert_bytes


def _can_compute_on_cpu(rank: Rank) -> bool:
    """An adapter's weights are on the GPU, so the experts that it changes must come there."""
    mixtures = [node for node in rank.graph.nodes if isinstance(node, MixExperts)]
    return bool(mixtures) and not any(node.slots for node in mixtures)


def _expert_host_bytes(rank: Rank) -> int:
    widths = (
        max(node.x.width, node.scratch.gate_and_up.width)
        for node in rank.graph.nodes
        if isinstance(node, MixExperts)
    )
    return FLOAT_BYTES * EXPERT_HOST_FLOATS * EXPERT_HOST_ROWS * max(widths)


def host_bytes(settings: PlanSettings, ranks: Sequence[Rank], plan: Plan) -> int:
    """Gives what our processes hold in RAM beside GPUs, before any weights are placed there."""
    shards = sum(GPU_HOST_BYTES + rank.host_bytes + rank.staging_bytes(settings.dtype) for rank in ranks)
    return settings.shared_bytes + plan.report.request_bytes + shards


def unused_ram(settings: PlanSettings, ranks: Sequence[Rank], plan: Plan) -> int:
    """Gives what the plan leaves of the budget for RAM. It is negative if the plan does not fit."""
    if settings.devices.kind == "cpu":
        return settings.budget - plan.planned_bytes
    placed = [replace(rank, offloaded=frozenset(plan.offloaded)) for rank in ranks]
    weights = sum(each.bytes for each in plan.report.placement if each.tier in (RAM, CPU))
    return settings.host_budget - host_bytes(settings, placed, plan) - weights


def check_host(settings: PlanSettings, ranks: Sequence[Rank], plan: Plan) -> None:
    needed = settings.host_budget - unused_ram(settings, ranks, plan)
    if needed > settings.host_budget:
        message = (
            f"the model does not fit in memory: it needs {size_text(needed)} of RAM beside the GPUs, "
            f"and the budget for RAM is {size_text(settings.host_budget)}"
        )
        raise Problem("memory", "--max-cpu-memory", message, "Raise `--max-cpu-memory`, or use fewer shards")


def check_disk(deployment: control.Deployment, ranks: Sequence[Rank], settings: PlanSettings) -> None:
    """Files that are there already are reused or replaced."""
    needed = 0
    for number, rank in enumerate(ranks, deployment.host * len(ranks)):
        groups = rank.group_bytes(settings.dtype).items()
        sizes = {group: size for group, size in groups if deployment.offloaded.get(group) == DISK}
        tables = offloaded_tables(rank.graph, deployment.offloaded)
        sizes[EMBEDDING] = sum(table.bytes(settings.dtype) for table in tables)
        for group, size in sizes.items():
            path = folder_of(deployment, number) / file_name(group)
            needed += max(0, size - (path.stat().st_size if os.access(path, os.R_OK) else 0))
    if not needed:
        return
    folder = folder_of(deployment, 0)
    nearest = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        message = f"offloaded weights cannot be written to `{nearest}`, which is no writable folder"
        raise Problem("disk", "--offload-dir", message, "Choose another place with `--offload-dir`")
    if needed > (free := shutil.disk_usage(nearest).free):
        message = (
            f"the disk is too full: offloaded weights need {size_text(needed)}, "
            f"and `{nearest}` has {size_text(free)} free"
        )
        raise Problem("disk", "--offload-dir", message, DISK_HINT)


def _placement(
    settings: PlanSettings, ranks: Sequence[Rank], tiers: Mapping[str, str]
) -> Iterator[control.Placed]:
    """Neighbouring layers of one tier make one entry."""
    fastest = RAM if settings.devices.kind == "cpu" else "gpu"

    def kind_and_tier(group: str) -> tuple[str, str]:
        return group.partition(" ")[0], tiers.get(group, fastest)

    for (kind, tier), run in groupby(ranks[0].group_bytes(settings.dtype), kind_and_tier):
        names = list(run)
        first, last = (name.partition(" ")[2] for name in (names[0], names[-1]))
        layers = f"layer {first}" if first == last else f"layers {first} to {last}"
        yield control.Placed(
            weights={"layer": layers, "experts": f"experts of {layers}"}.get(kind, kind),
            tier=tier,
            bytes=sum(rank.group_bytes(settings.dtype)[name] for rank in ranks for name in names),
        )


def usual_read_bytes(graph: Graph, dtype: torch.dtype) -> int:
    return statistics.median_low(each.bytes(dtype) for group in groups_of(graph).values() for each in group)


def seconds_a_step(settings: PlanSettings, ranks: Sequence[Rank], plan: Plan, rates: Rates) -> float:
    """Gives the time of one token's reads. The ranks share a disk, and each GPU has a link of its own.

    Routers are taken to choose evenly. One that favours some experts makes their cache more useful.
    """
    read = dict.fromkeys((None, RAM, CPU, DISK), 0.0)
    on_disk = cached = 0.0
    for group in ranks[0].group_bytes(settings.dtype).keys() - {EMBEDDING}:
        size, tier = sum(rank.group_bytes(settings.dtype)[group] for rank in ranks), plan.offloaded.get(group)
        read[tier] += size * (chosen_share(ranks[0].graph) if is_experts(group) else 1)
        on_disk += size * (is_experts(group) and tier == DISK)
    if on_disk:
        cached = chosen_share(ranks[0].graph) * min(on_disk, plan.expert_cache_bytes * len(ranks))
    from_disk = (read[DISK] - cached) / rates.disk
    if settings.devices.kind == "cpu":
        return from_disk + (read[None] + cached) / rates.memory
    return max(from_disk, (read[RAM] + read[DISK]) / len(ranks) / LINK_RATE) + read[CPU] / rates.memory
