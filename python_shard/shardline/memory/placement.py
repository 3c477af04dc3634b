"""The plan under `--offload`: the sizes of steps and the KV cache, and the tier of each group of weights."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from shardline.arithmetic import ceil_div
from shardline.graph.nodes import Route
from shardline.memory.plan import DEFAULT_SEQUENCES, Plan, PlanSettings, Rank, make_plan
from shardline.offload.pieces import DISK, EMBEDDING, RAM, offloaded_tables
from shardline.offload.store import DISK_HINT, file_name, folder_of
from shardline.problems import Problem, size_text
from shardline.proto import control_pb2 as control

# A read of the weights serves a whole step, so steps are as large as a third of the spare memory allows.
STEP_TOKENS = {
    "cpu": (2048, 1024, 512, 256, 128, 64, 32),
    "cuda": (8192, 4096, 2048, 1024, 512, 256, 128, 32),
}
# The expected speed assumes these bytes a second: an NVMe disk, and PCIe 3. The launcher quotes them.
DISK_RATE, LINK_RATE = 2e9, 12e9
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
    allowed = floor.needed_bytes + (settings.budget - floor.needed_bytes) // 3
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
    settings = replace(settings, cache_tokens=plan.report.cache_tokens, context=plan.capacity.positions)

    sharers = ceil_div(len(ranks), len(settings.devices.gpu_bytes) or len(ranks))
    spare = settings.budget - plan.planned_bytes
    host_spare = settings.host_budget - host_bytes(settings, bare, plan)
    tiers = {}
    for group in groups:
        sizes = [rank.group_bytes(settings.dtype)[group] for rank in ranks]
        if (size := sum(sizes) if on_cpu else sharers * max(sizes)) <= spare:
            spare -= size
        elif not on_cpu and group != EMBEDDING and sum(sizes) <= host_spare:
            tiers[group], host_spare = RAM, host_spare - sum(sizes)
        else:
            tiers[group] = DISK
    plan = make_plan(settings, [replace(rank, offloaded=frozenset(tiers)) for rank in ranks])
    plan.report.placement.extend(_placement(settings, ranks, tiers))
    plan.report.seconds_a_step = _seconds_a_step(settings, ranks, tiers)
    return replace(plan, offloaded=tiers)


def host_bytes(settings: PlanSettings, ranks: Sequence[Rank], plan: Plan) -> int:
    """Gives what our processes hold in RAM beside GPUs, before any weights are placed there."""
    shards = sum(GPU_HOST_BYTES + rank.host_bytes + rank.staging_bytes(settings.dtype) for rank in ranks)
    return settings.shared_bytes + plan.report.request_bytes + shards


def unused_ram(settings: PlanSettings, ranks: Sequence[Rank], plan: Plan) -> int:
    """Gives what the plan leaves of the budget for RAM. It is negative if the plan does not fit."""
    if settings.devices.kind == "cpu":
        return settings.budget - plan.planned_bytes
    placed = [replace(rank, offloaded=frozenset(plan.offloaded)) for rank in ranks]
    weights = sum(each.bytes for each in plan.report.placement if each.tier == RAM)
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


def _seconds_a_step(settings: PlanSettings, ranks: Sequence[Rank], tiers: Mapping[str, str]) -> float:
    """Gives the time of one token's reads. The ranks share a disk, and each GPU has a link of its own."""
    route = next((node for node in ranks[0].graph.nodes if isinstance(node, Route)), None)
    chosen = route.routing.chosen / route.logits.width if route else 0
    read = dict.fromkeys((RAM, DISK), 0.0)
    for group, tier in tiers.items():
        if group == EMBEDDING:
            continue
        share = chosen if group.startswith("experts") else 1
        read[tier] += share * sum(rank.group_bytes(settings.dtype)[group] for rank in ranks)
    linked = 0 if settings.devices.kind == "cpu" else sum(read.values()) / len(ranks)
    return max(read[DISK] / DISK_RATE, linked / LINK_RATE)
