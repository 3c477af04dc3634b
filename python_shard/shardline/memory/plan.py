"""The memory plan: what each rank will hold, how many tokens fit, and which flags would make it fit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from shardline.arithmetic import ceil_div
from shardline.backends.shared_memory import shared_memory_bytes
from shardline.backends.workspace import FLOAT_BYTES
from shardline.graph.backend import BackendSpec
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.memory import vision
from shardline.memory.devices import Devices
from shardline.memory.gpu import CUDA_SLACK_BYTES
from shardline.memory.kv_cache import MAX_BLOCKS, CacheSizes, max_blocks
from shardline.memory.request_share import RequestShare
from shardline.models.assembly import Assembly
from shardline.offload.pieces import PIECE_BYTES, STAGING_BUFFERS, groups_of, is_experts
from shardline.problems import Problem, size_text
from shardline.proto import control_pb2 as control

# We measured these pages, which a shard dirties or maps beyond the fork parent's (gRPC, threads, kernel
# code).
CPU_SHARD_BYTES = 30 << 20
# This is an estimate of what importing transformers and a model's code adds to a shard.
TRANSFORMERS_BYTES = 150 << 20
# An adapter is read in pieces. DoRA also holds a few numbers for each output of the model.
ADAPTER_LOADING_BYTES = 48 << 20
# This estimates the CUDA context, NCCL's buffers and the slack. A shard measures what is really free.
GPU_SHARD_BYTES = (1 << 30) + CUDA_SLACK_BYTES
# A step on a CPU is kept short, since running streams wait for it.
DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
DEFAULT_SEQUENCES = 128
DEFAULT_CONCURRENT_REQUESTS = {"cpu": 128, "cuda": 512}
# A GPU takes steps of this size instead, if they leave it this share of its KV cache.
LARGE_STEP_TOKENS, LARGE_STEP_SEQUENCES, SHARE_KEPT = 8192, 512, 0.85
# Left to itself, the context length shrinks to what fits, but not below this.
MIN_DEFAULT_CONTEXT = 256
# Among several models, each one's KV cache holds so many tokens if they fit, however small its share.
MIN_SHARED_CONTEXT = 8192
QUALITY_LOST = {"int8": "very little quality (8-bit weights)", "int4": "some quality (4-bit weights)"}


@dataclass(frozen=True)
class Rank:
    assembly: Assembly
    # These groups of weights are not on the device.
    offloaded: frozenset[str] = frozenset()
    # Sizes are remembered, since a refusal tries many plans and a model can have 30,000 matrices.
    _sizes: dict[torch.dtype, tuple[int, dict[str, int], int]] = field(default_factory=dict)

    @property
    def graph(self) -> Graph:
        return self.assembly.graph

    @property
    def host_bytes(self) -> int:
        """Gives what it holds in RAM whatever its device, for images and for loading an adapter."""
        images = vision.host_bytes(self.assembly.vision) if self.assembly.vision else 0
        return images + (ADAPTER_LOADING_BYTES if self.assembly.sites else 0)

    def draft_bytes(self, backend: BackendSpec, capacity: Capacity) -> int:
        """Gives the draft's workspace, and the copies that sampling makes of the draft tokens' logits."""
        draft, depth = self.assembly.draft, self.assembly.max_draft_tokens
        copied_rows = min(capacity.logits_rows, capacity.sequences * depth)
        workspace = backend.workspace_bytes(draft.graph, draft.capacity(capacity), False) if draft else 0
        return workspace + FLOAT_BYTES * copied_rows * self.graph.vocabulary

    def cache_sizes(self, backend: BackendSpec, dtype: torch.dtype, capacity: Capacity) -> CacheSizes:
        return CacheSizes(
            self.graph, dtype, capacity, backend, self.assembly.draft, self.assembly.spare_states
        )

    def min_step_tokens(self, sequences: int, context_length: int) -> int:
        """Tokens that attend both ways must share a step. An image's do so beside the running sequences."""
        assembly = self.assembly
        if assembly.pooling and assembly.pooling.message.two_way:
            return context_length
        if assembly.vision and assembly.vision.text_side.two_way:
            return assembly.vision.tower.max_tokens + sequences
        return 1

    def group_bytes(self, dtype: torch.dtype) -> dict[str, int]:
        return self._measure(dtype)[1]

    def weight_bytes(self, dtype: torch.dtype) -> int:
        vectors, groups, _ = self._measure(dtype)
        return vectors + sum(size for group, size in groups.items() if group not in self.offloaded)

    def staging_bytes(self, dtype: torch.dtype) -> int:
        """Gives what offloaded pieces pass through.

        Whole groups of outputs can make a piece a little larger.
        """
        return STAGING_BUFFERS * min(self._measure(dtype)[2], PIECE_BYTES) * 9 // 8 if self.offloaded else 0

    def unpacking_bytes(self, dtype: torch.dtype) -> int:
        """A dense expert that comes to a GPU in the CPU's layout takes up to two more copies of a piece."""
        streams_experts = any(map(is_experts, self.offloaded))
        return 2 * self.staging_bytes(dtype) // STAGING_BUFFERS if streams_experts else 0

    def _measure(self, dtype: torch.dtype) -> tuple[int, dict[str, int], int]:
        """Gives the bytes of all vectors, of each group of matrices, and of the largest weight."""
        if dtype not in self._sizes:
            sizes = {weight: weight.bytes(dtype) for weight in self.assembly.weights}
            groups = {
                name: sum(sizes[each] for each in group) for name, group in groups_of(self.graph).items()
            }
            self._sizes[dtype] = sum(sizes.values()) - sum(groups.values()), groups, max(sizes.values())
        return self._sizes[dtype]


@dataclass(frozen=True)
class PlanSettings:
    """The settings that a plan is made for. `None` leaves a limit to the plan."""

    devices: Devices
    quantize: str
    may_quantize: bool
    dtype: torch.dtype
    context: int
    budget: int
    # This is the budget for RAM beside GPUs.
    host_budget: int
    shared_bytes: int
    request_share: RequestShare
    sequences: int | None
    input_flag: str
    input_tokens: int | None
    total_tokens: int | None
    step_tokens: int | None
    cache_tokens: int | None
    # For a job whose requests are all known, the size of a batch counts for more than one stream's speed.
    runs_a_batch: bool = False
    # So many models take turns in the budget.
    models: int = 1
    # Whether there is a `--kv-cache-dir`.
    stores_blocks: bool = False


@dataclass(frozen=True)
class Plan:
    capacity: Capacity
    blocks: int
    report: control.MemoryPlan
    # These are the bytes with the smallest KV cache that will do: on the fullest GPU, or for all processes on
    # a CPU.
    needed_bytes: int
    # These are the bytes with the KV cache that the plan has.
    planned_bytes: int
    min_tokens: int
    # This has the tier of each group that is not on the device.
    offloaded: Mapping[str, str] = field(default_factory=dict)
    # For each rank: the RAM in which it keeps the experts from the disk that it has used last.
    expert_cache_bytes: int = 0

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.report.budget_bytes


def make_plan(settings: PlanSettings, ranks: Sequence[Rank]) -> Plan:
    plan = _plan_for_steps(settings, ranks)
    if settings.devices.kind == "cpu" or (settings.step_tokens and settings.sequences) or not plan.fits:
        return plan
    step_tokens = settings.step_tokens or LARGE_STEP_TOKENS
    large = _plan_for_steps(
        replace(settings, step_tokens=step_tokens, sequences=settings.sequences or LARGE_STEP_SEQUENCES),
        ranks,
    )
    return large if large.fits and large.blocks >= SHARE_KEPT * plan.blocks else plan


def _plan_for_steps(settings: PlanSettings, ranks: Sequence[Rank]) -> Plan:
    plan = _plan_for_context(settings, ranks)
    if settings.total_tokens or plan.capacity.positions == settings.context:
        return plan
    # Tables grow with the context length, so one that is too long takes memory from the cache for nothing.
    return _plan_for_steps(
        replace(settings, context=max(plan.capacity.positions, settings.context // 2)), ranks
    )


def _plan_for_context(settings: PlanSettings, ranks: Sequence[Rank]) -> Plan:
    backend = settings.devices.backend

    def blocks_for(tokens: int) -> int:
        return ceil_div(tokens, backend.block_size)

    context_length = settings.total_tokens or min(settings.context, settings.cache_tokens or settings.context)
    minimum = settings.total_tokens or min(
        context_length, max(MIN_DEFAULT_CONTEXT, (settings.input_tokens or 0) + 1)
    )
    step_tokens = settings.step_tokens or DEFAULT_STEP_TOKENS[settings.devices.kind]
    sequences = min(settings.sequences or DEFAULT_SEQUENCES, step_tokens)
    step_tokens = max(step_tokens, ranks[0].min_step_tokens(sequences, context_length))
    capacity = Capacity(min(step_tokens, sequences * context_length), sequences, context_length)
    if (pooling := ranks[0].assembly.pooling) and pooling.needs_every_token:
        capacity = replace(capacity, min_logits_rows=capacity.tokens)
    elif ranks[0].assembly.max_draft_tokens >= capacity.min_logits_rows:
        capacity = replace(capacity, min_logits_rows=ranks[0].assembly.max_draft_tokens + 1)
    on_cpu = settings.devices.kind == "cpu"
    runtime = CPU_SHARD_BYTES if on_cpu else GPU_SHARD_BYTES
    if on_cpu and ranks[0].graph.eager:
        runtime += TRANSFORMERS_BYTES
    if settings.devices.collective == "shm":
        runtime += shared_memory_bytes(len(ranks)) // len(ranks)
    report = control.MemoryPlan(
        budget_bytes=settings.budget, shared_bytes=settings.shared_bytes if on_cpu else 0
    )
    for rank in ranks:
        images = rank.assembly.vision
        report.ranks.add(
            weight_bytes=rank.weight_bytes(settings.dtype),
            workspace_bytes=rank.staging_bytes(settings.dtype)
            + (0 if on_cpu else rank.unpacking_bytes(settings.dtype))
            + backend.workspace_bytes(rank.graph, capacity, bool(rank.offloaded))
            + rank.draft_bytes(backend, capacity)
            + (vision.device_bytes(images, backend, settings.dtype) if images else 0),
            runtime_bytes=runtime + (rank.host_bytes if on_cpu else 0),
        )
    caches = [rank.cache_sizes(backend, settings.dtype, capacity) for rank in ranks]
    if settings.stores_blocks and on_cpu:
        for planned, cache in zip(report.ranks, caches, strict=True):
            planned.runtime_bytes += cache.transfer_bytes()
    fixed = [rank.weight_bytes + rank.workspace_bytes + rank.runtime_bytes for rank in report.ranks]
    # All processes on a CPU share one budget, and so do the ranks on one GPU.
    budgets = 1 if on_cpu else min(len(ranks), len(settings.devices.gpu_bytes) or len(ranks))
    share = settings.request_share

    def fullest(blocks: int) -> int:
        held = [own + cache.bytes(blocks) for own, cache in zip(fixed, caches, strict=True)]
        requests = share.needed_bytes(min(context_length, blocks * backend.block_size)) if on_cpu else 0
        return report.shared_bytes + requests + max(sum(held[at::budgets]) for at in range(budgets))

    allowed = settings.budget
    if on_cpu and not settings.cache_tokens:
        quarter = report.shared_bytes + share.needed_bytes(context_length) + sum(fixed) + settings.budget // 4
        with_context = fullest(blocks_for(context_length))
        if with_context <= settings.budget:
            # One whole context comes first, then a third of the rest for requests, then the quarter.
            allowed -= share.spare_bytes(context_length, (settings.budget - with_context) // 3)
            allowed = max(with_context, min(allowed, quarter))
        elif ranks[0].offloaded:
            # The rest of the budget keeps weights in memory.
            allowed = min(allowed, quarter)
    if settings.models > 1 and not settings.cache_tokens:
        # All the caches together get a quarter of the budget, so that more of the models stay loaded.
        with_share = fullest(0) + settings.budget // (4 * settings.models)
        allowed = min(allowed, max(with_share, fullest(blocks_for(min(context_length, MIN_SHARED_CONTEXT)))))
    maximum = min(
        sequences * blocks_for(context_length), blocks_for(settings.cache_tokens or 0) or MAX_BLOCKS
    )
    blocks = max(blocks_for(minimum), min(maximum, max_blocks(lambda blocks: fullest(blocks) <= allowed)))
    report.cache_tokens = blocks * backend.block_size
    for planned, cache in zip(report.ranks, caches, strict=True):
        planned.cache_bytes = cache.bytes(blocks)
    needed = fullest(blocks_for(minimum))
    planned_bytes = fullest(blocks)
    capacity = replace(capacity, positions=min(context_length, report.cache_tokens))
    report.full_requests = caches[0].sequences_in(blocks, capacity.positions)
    report.request_bytes = share.needed_bytes(capacity.positions)
    return Plan(capacity, blocks, report, needed, planned_bytes, minimum)


def refusal(
    settings: PlanSettings,
    plan: Plan,
    build_ranks: Callable[[int, str], Sequence[Rank]],
    place: Callable[[PlanSettings, Sequence[Rank]], Plan],
    offloading: bool,
) -> Problem:
    """`place` makes the plan with `--offload`."""
    on_cpu = settings.devices.kind == "cpu"
    flag = "--max-cpu-memory" if on_cpu else "--max-gpu-memory"
    weights = [rank.weight_bytes for rank in plan.report.ranks]
    share = f"{size_text(sum(weights) if on_cpu else max(weights))} of it weights"
    if offloading:
        share = f"the floor for {'RAM' if on_cpu else 'a GPU'}, with all matrices offloaded"
    message = (
        f"the model does not fit in memory: it needs {size_text(plan.needed_bytes)}"
        f"{'' if on_cpu else ' per GPU'} "
        f"({share}), and the budget is {size_text(settings.budget)}"
    )
    # The launcher's and the interpreter's own size varies a little from start to start.
    margin = settings.shared_bytes // 20 if on_cpu else 0
    tight = replace(settings, budget=settings.budget - margin)
    planner = place if offloading else make_plan
    slower = ""
    if not offloading:
        floor = place(tight, build_ranks(settings.devices.shards, settings.quantize))
        slower = ". `--offload` serves it in this memory too, more slowly"
        if not floor.fits:
            slower = f". With `--offload` it needs {size_text(floor.needed_bytes + margin)}"
    for flags, other in _alternatives(tight, plan.capacity):
        try:
            if (fitting := planner(other, build_ranks(other.devices.shards, other.quantize))).fits:
                cost = _given_up(settings, plan.capacity, other, fitting.capacity)
                return Problem("memory", flag, message, f"It fits with `{flags}`{cost}{slower}")
        except Problem:
            # There are more shards than the model has heads.
            continue
    if not offloading and floor.fits:
        return Problem("memory", flag, message, "It fits with `--offload`, and is slower then")
    enough = f"{flag} {ceil_div(plan.needed_bytes + margin, 2**20)}MiB"
    return Problem(
        "memory", flag, message, f"Where there is that much memory, it fits with `{enough}`{slower}"
    )


def _given_up(settings: PlanSettings, capacity: Capacity, other: PlanSettings, fitting: Capacity) -> str:
    """Says what a proposal costs, as the end of its sentence."""
    costs = []
    if other.quantize != settings.quantize:
        costs.append(QUALITY_LOST[other.quantize])
    elif other.dtype != settings.dtype:
        costs.append("the precision of float32")
    if fitting.positions < (wanted := settings.total_tokens or settings.context):
        costs.append(f"context ({fitting.positions} tokens in place of {wanted})")
    if fitting.sequences < capacity.sequences:
        costs.append(f"concurrency ({fitting.sequences} requests at once in place of {capacity.sequences})")
    if other.step_tokens and fitting.tokens < capacity.tokens:
        costs.append(f"prompt speed (steps of {fitting.tokens} tokens in place of {capacity.tokens})")
    if other.devices.shards > settings.devices.shards:
        costs.append(f"{other.devices.shards - settings.devices.shards} more of the GPUs")
    return f", which gives up {' and '.join(costs)}" if costs else ""


def _alternatives(settings: PlanSettings, capacity: Capacity) -> Iterator[tuple[str, PlanSettings]]:
    """Gives other flags to try, the least drastic first."""
    devices = settings.devices
    if devices.kind == "cuda":
        counts = [devices.shards, *range(devices.shards + 1, (len(devices.gpu_bytes) or 8) + 1)]
    else:
        counts = list(dict.fromkeys([devices.shards, 1]))
    half = torch.bfloat16 if settings.dtype == torch.float32 else settings.dtype
    precisions = [(settings.dtype, settings.quantize), (half, settings.quantize)]
    if settings.may_quantize:
        precisions += [(half, method) for method in ("int8", "int4") if settings.quantize != "int4"]
    for dtype, quantize in dict.fromkeys(precisions):
        for shards in counts:
            base = replace(settings, dtype=dtype, quantize=quantize, devices=replace(devices, shards=shards))
            flags = []
            if dtype != settings.dtype:
                flags.append(f"--dtype {str(dtype).removeprefix('torch.')}")
            if quantize != settings.quantize:
                flags.append(f"--quantize {quantize}")
            if shards != devices.shards:
                flags.append(f"--num-shard {shards}")
            if flags:
                yield " ".join(flags), base
            for limits, smaller in _smaller_limits(base, capacity):
                yield " ".join([*flags, limits]), smaller


def _smaller_limits(settings: PlanSettings, capacity: Capacity) -> Iterator[tuple[str, PlanSettings]]:
    total = capacity.positions
    step = capacity.tokens
    sequences = capacity.sequences
    while total > 128 or step > 32:
        total = max(total // 2, min(total, 128))
        step = max(step // 2, min(step, 32))
        sequences = min(step, max(sequences // 2, 1))
        flags = f"--max-total-tokens {total} --max-batch-prefill-tokens {step} --max-batch-size {sequences}"
        if settings.input_tokens and settings.input_tokens >= total:
            flags += f" {settings.input_flag} {total - 1}"
        yield flags, replace(settings, total_tokens=total, step_tokens=step, sequences=sequences)
