"""Builds the model for every rank of this host, plans its memory, and fills in the deployment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from gguf import LlamaFileType
from loguru import logger

from shardline.adapters.files import Adapter
from shardline.arithmetic import ceil_div
from shardline.memory import host, placement, speeds
from shardline.memory import plan as memory
from shardline.memory.devices import Devices
from shardline.memory.request_share import RequestShare
from shardline.models.assembly import Drafting, assemble
from shardline.models.loader import ModelLoader, ServedModel
from shardline.offload import store
from shardline.probe import adapters, block_store, images, pooling, speculation
from shardline.probe.devices import graph_batches
from shardline.probe.quiet import quietly
from shardline.problems import Problem, Problems
from shardline.proto import control_pb2 as control
from shardline.weights.checkpoint import Checkpoint
from shardline.weights.sharding import ShardPlan

# Measured: what the launcher's parsed tokenizer holds for each byte of its JSON.
TOKENIZER_BYTES_PER_BYTE = 18


@dataclass(frozen=True)
class Machine:
    devices: Devices
    resting_bytes: int
    # It is measured once, so that the variant that is found to fit does fit.
    budget: Callable[[], int]


class Planner:
    """Makes the ranks for any shard count and `--quantize`, since a refusal tries others."""

    def __init__(
        self,
        settings: control.Settings,
        machine: Machine,
        loader: ModelLoader,
        tokenizer_bytes: int,
        problems: Problems,
        listed: Sequence[Adapter] = (),
    ) -> None:
        self._settings, self._loader, self._listed = settings, loader, listed
        # One rank alone meets every tensor, even where the shard count is a problem too.
        self.model, self._whole = loader.build(ShardPlan(0, 1), problems)
        with problems.collecting():
            _check_limits(settings, self.model, generates=not loader.pooling)
        if listed:
            self._listed = adapters.fitting(listed, assemble(loader, self.model, self._whole), problems)
        # Without this, any tower is left out.
        self._images: control.Images | None = None
        self._drafting: Drafting | None = None
        self._built = cache(self._build)
        self.ranks = cache(self._assemble)

        devices, resting_bytes = machine.devices, machine.resting_bytes
        requests = settings.max_concurrent_requests or memory.DEFAULT_CONCURRENT_REQUESTS[devices.kind]
        context = max(self.model.context, settings.max_input_tokens + 1)
        if loader.pooling:
            context = settings.max_input_tokens or min(
                self.model.context, loader.pooling.max_tokens or context
            )
        self.settings = memory.PlanSettings(
            devices=devices,
            quantize=loader.options.quantize,
            may_quantize=not self._whole.formats.used,
            dtype=_dtype(settings, devices, self._whole, loader),
            context=context,
            budget=machine.budget(),
            host_budget=settings.max_cpu_memory or host.free_bytes() + resting_bytes,
            shared_bytes=resting_bytes + TOKENIZER_BYTES_PER_BYTE * tokenizer_bytes,
            request_share=RequestShare(
                0 if settings.host else settings.max_request_memory or None, requests, self.model.vocabulary
            ),
            sequences=min(settings.max_sequences, requests) or None,
            input_flag=settings.input_flag,
            input_tokens=settings.max_input_tokens or None,
            total_tokens=settings.max_total_tokens or None,
            step_tokens=settings.max_step_tokens or None,
            cache_tokens=settings.max_cache_tokens or None,
            runs_a_batch=settings.runs_a_batch,
            models=settings.shared_budget.models or 1,
            stores_blocks=settings.HasField("block_store"),
        )

    def quantization(self) -> str:
        source, used = self._loader.source, self._whole.formats.used
        if source.gguf and isinstance(kind := source.gguf.metadata.get("general.file_type"), int):
            names = {each.value: each.name.partition("_")[2] for each in LlamaFileType}
            return f"GGUF {names.get(kind, '')}".strip()
        return ", ".join(name for name, _ in used.most_common() if name) or self._loader.options.quantize

    def plan_with_draft(self, drafting: Drafting | None) -> tuple[list[memory.Rank], memory.Plan]:
        """Later plans keep this proposer."""
        self._drafting = drafting
        return self.plan()

    def plan(self, with_images: control.Images | None = None) -> tuple[list[memory.Rank], memory.Plan]:
        self._images = with_images
        self.ranks.cache_clear()
        ranks = self.ranks(self.settings.devices.shards, self.settings.quantize)
        plan = memory.make_plan(self.settings, ranks)
        # Without the headers or the GPUs, the sizes are guesses.
        may_place = self._settings.offload and self._loader.source.lost == set() and self.settings.budget
        return ranks, placement.place(self.settings, ranks) if may_place and not plan.fits else plan

    def _build(self, shards: int, quantize: str) -> list[tuple[ServedModel, Checkpoint]]:
        settings = self._settings
        here, uneven = divmod(shards, settings.hosts or 1)
        if uneven:
            raise Problem("arguments", "--num-shard", f"{settings.hosts} hosts cannot share {shards} shards")
        if (shards, quantize) == (1, self._loader.options.quantize):
            return [(self.model, self._whole)]
        with quietly():
            loader, ranks = (
                self._loader.with_quantize(quantize),
                range(settings.host * here, (settings.host + 1) * here),
            )
            return [loader.build(ShardPlan(rank, shards), Problems()) for rank in ranks]

    def _assemble(self, shards: int, quantize: str) -> list[memory.Rank]:
        built = self._built(shards, quantize)
        assemblies = [assemble(self._loader, *each, self._images, self._drafting) for each in built]
        if self._listed or self._settings.runtime_adapters:
            sizes = adapters.pool_for(self._settings, self._listed, assemblies, self.settings)
            assemblies = [each.with_adapters(sizes) for each in assemblies]
        return [memory.Rank(each) for each in assemblies]


def plan_model(
    settings: control.Settings,
    machine: Machine,
    loader: ModelLoader,
    findings: control.Findings,
    problems: Problems,
    listed: Sequence[Adapter] = (),
    draft: ModelLoader | None = None,
) -> None:
    deployment, devices = findings.deployment, machine.devices
    tokenizer_bytes = sum(len(text.tokenizer_json) for text in (findings.text, *findings.adapter_texts))
    planner = Planner(settings, machine, loader, tokenizer_bytes, problems, listed)
    model, planned = planner.model, planner.settings
    findings.vocabulary = model.vocabulary
    findings.quantization = planner.quantization()
    ranks, plan = planner.plan()
    if limit := ranks[0].graph.rotary_limit:
        findings.rotary_limit.tokens = limit.tokens
        findings.rotary_limit.recomputes = limit.recomputes
    # Without the headers or the GPUs, the sizes are guesses, and the real problem is known already.
    if loader.source.lost != set() or not planned.budget:
        return
    if settings.offload_dir:
        deployment.offload_dir = str(Path(settings.offload_dir).expanduser().absolute())
    deployment.cores = min(settings.cores, host.cores())

    graph = ranks[0].graph

    def rates() -> speeds.Rates:
        read_bytes = placement.usual_read_bytes(graph, planned.dtype)
        return speeds.measure(store.folder_of(deployment, 0), deployment.cores, read_bytes)

    if not problems:
        chooser = speculation.Chooser(settings, planned, planner.plan_with_draft, rates)
        ranks, plan = chooser.choose(loader, model, draft, findings, (ranks, plan))
    if plan.fits and not problems:
        ranks, plan = _with_tower(settings, planner, loader, findings, (ranks, plan))
    if loader.pooling:
        with problems.collecting():
            pooling.describe(loader.pooling, ranks[0].graph.vocabulary, findings)
    if sites := ranks[0].assembly.sites:
        adapters.record_sizes(sites.sizes, deployment.adapters)
    findings.plan.CopyFrom(plan.report)
    unused = placement.unused_ram(planned, ranks, plan)
    findings.plan.spare_request_bytes = planned.request_share.spare_bytes(plan.capacity.positions, unused)
    shared_bytes = machine.resting_bytes + plan.report.request_bytes
    ram_budget = planned.budget if devices.kind == "cpu" else planned.host_budget
    findings.plan.own_ram_bytes = max(0, ram_budget - unused - shared_bytes)
    findings.plan.own_gpu_bytes = 0 if devices.kind == "cpu" else plan.planned_bytes
    _record_plan(settings, planned, ranks, plan, deployment)
    if settings.HasField("block_store"):
        with problems.collecting():
            block_store.describe(settings, findings)
    _choose_for_gpus(settings, devices, planned.budget, deployment)
    if not plan.fits:
        raise memory.refusal(planned, plan, planner.ranks, placement.place, settings.offload)
    if devices.kind == "cuda" and (settings.max_cpu_memory or plan.offloaded):
        placement.check_host(planned, ranks, plan)
    if plan.offloaded:
        placement.check_disk(deployment, ranks, planned)
        findings.plan.disk_rate, findings.plan.memory_rate = rates()
        findings.plan.seconds_a_step = placement.seconds_a_step(planned, ranks, plan, rates())
    wanted = planned.context if loader.pooling else model.context
    if not (planned.total_tokens or planned.cache_tokens) and plan.capacity.positions < wanted:
        reason = "more would leave less room for weights" if plan.offloaded else "no more fit"
        if planned.models > 1:
            reason = "the models share the budget. `max-total-tokens` asks for more"
        logger.warning(
            f"Requests may have {plan.capacity.positions} of the model's {wanted} tokens: {reason}"
        )
    if plan.capacity.tokens > (planned.step_tokens or plan.capacity.tokens):
        logger.warning(
            f"`--max-batch-prefill-tokens` is raised to {plan.capacity.tokens}, since tokens that attend "
            "both ways must share a step"
        )


def _with_tower(
    settings: control.Settings,
    planner: Planner,
    loader: ModelLoader,
    findings: control.Findings,
    without: tuple[list[memory.Rank], memory.Plan],
) -> tuple[list[memory.Rank], memory.Plan]:
    """A model that fits only without its tower, or whose tower we cannot run, is served for text."""
    deployment, (_, text_plan) = findings.deployment, without
    if not loader.config.get("vision_config"):
        return without
    if settings.model_options.language_model_only:
        deployment.tower_left_out = "`--language-model-only` is given"
        return without
    try:
        for limits in images.limits_to_try(settings, planner.settings.devices, findings.text):
            ranks, plan = planner.plan(limits)
            vision = ranks[0].assembly.vision
            assert vision
            on_gpus = planner.settings.devices.kind == "cuda" and (settings.max_cpu_memory or plan.offloaded)
            fits = plan.fits and not (on_gpus and placement.unused_ram(planner.settings, ranks, plan) < 0)
            # It must leave room for a request with an image, and must not bring offload about.
            is_roomy = plan.capacity.positions >= min(
                text_plan.capacity.positions, 2 * vision.tower.max_tokens
            )
            if fits and is_roomy and bool(plan.offloaded) == bool(text_plan.offloaded):
                deployment.images.CopyFrom(images.describe(vision, limits))
                return ranks, plan
        deployment.tower_left_out = "it does not fit in memory beside the text model"
    except Problem as problem:
        deployment.tower_left_out = problem.message
    deployment.warnings.append(
        f"The vision tower is left out, so images are refused: {deployment.tower_left_out}"
    )
    return without


def _record_plan(
    settings: control.Settings,
    planned: memory.PlanSettings,
    ranks: Sequence[memory.Rank],
    plan: memory.Plan,
    deployment: control.Deployment,
) -> None:
    devices = planned.devices
    deployment.offloaded.update(plan.offloaded)
    deployment.expert_cache_bytes = plan.expert_cache_bytes
    deployment.device = devices.kind
    deployment.shards = devices.shards
    deployment.gpus = len(devices.gpu_bytes)
    deployment.hosts = settings.hosts
    deployment.host = settings.host
    deployment.kernels = devices.backend.name
    deployment.multi_step_decoding = devices.backend.uses_multi_step_decoding
    deployment.collective = devices.collective
    deployment.dtype = str(planned.dtype).removeprefix("torch.")
    deployment.max_total_tokens = plan.capacity.positions
    deployment.min_total_tokens = 0 if planned.total_tokens else plan.min_tokens
    deployment.max_concurrent_requests = planned.request_share.concurrent_requests
    deployment.max_step_tokens = plan.capacity.tokens
    deployment.max_sequences = plan.capacity.sequences
    deployment.cache_blocks = plan.blocks
    deployment.max_outputs = plan.capacity.logits_rows
    deployment.keeps_own_cache = bool(ranks[0].graph.own_cache)
    if torch_model := ranks[0].graph.torch_model:
        served = f"This model is served through transformers, which is slower. It runs {torch_model.method}"
        if deployment.keeps_own_cache:
            deployment.warnings.append(f"{served}, with no prefix caching and no speculative decoding")
        else:
            logger.info(served)


def _choose_for_gpus(
    settings: control.Settings, devices: Devices, budget: int, deployment: control.Deployment
) -> None:
    deployment.kernels_named = bool(settings.kernels)
    if devices.backend.captures_cuda_graphs:
        deployment.graph_batches.extend(graph_batches(settings.cuda_graphs, deployment.max_sequences))
    elif any(settings.cuda_graphs):
        deployment.warnings.append(f"`--cuda-graphs` has no effect on the `{devices.backend.name}` kernels")
    if devices.kind == "cuda":
        deployment.gpu_budget_bytes = budget
        # A shard measures what fits, so the plan's estimate is no limit.
        maximum = deployment.max_sequences * ceil_div(deployment.max_total_tokens, devices.backend.block_size)
        asked = ceil_div(settings.max_cache_tokens, devices.backend.block_size)
        # Among several models it is one, since the others are given what the plan leaves.
        if not settings.HasField("shared_budget"):
            deployment.cache_blocks = max(deployment.cache_blocks, min(maximum, asked or maximum))
        if not devices.has_bfloat16:
            deployment.warnings.append(
                f"This GPU is below sm_80, so it runs the slower `{devices.backend.name}` kernels, "
                f"in {deployment.dtype}"
            )
    for warning in deployment.warnings:
        logger.warning(warning)


def _check_limits(settings: control.Settings, model: ServedModel, generates: bool) -> None:
    flag = "--max-total-tokens" if settings.max_total_tokens else settings.input_flag
    asked = settings.max_total_tokens or settings.max_input_tokens + generates
    if asked <= model.context:
        return
    message = f"`{flag}` asks for requests of {asked} tokens, and the model has {model.context} positions"
    if model.context_is_fixed:
        raise Problem("arguments", flag, message, f"Lower `{flag}`, or leave it out")
    logger.warning(f"{message}: answers may degrade beyond that")


def _dtype(
    settings: control.Settings, devices: Devices, checkpoint: Checkpoint, loader: ModelLoader
) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, settings.dtype) if settings.dtype else checkpoint.dtype()
    # GGUF's F16 is the converter's default, whatever the model was trained in. Gemma overflows it on a GPU.
    is_gemma = loader.source.gguf and str(loader.config["model_type"]).startswith("gemma")
    if dtype == torch.float16 and is_gemma and not settings.dtype:
        dtype = torch.bfloat16
    if dtype == torch.bfloat16 and not settings.dtype and not devices.has_bfloat16:
        return torch.float16
    return dtype


def budget_of(settings: control.Settings, devices: Devices, resting_bytes: int) -> int:
    if devices.kind == "cpu":
        if settings.HasField("max_gpu_memory") or settings.cuda_memory_fraction < 1:
            logger.warning("`--max-gpu-memory` and `--cuda-memory-fraction` have no effect on a CPU")
        return settings.max_cpu_memory or host.free_bytes() + resting_bytes
    here = devices.shards // (settings.hosts or 1)
    card = min(devices.gpu_bytes[:here], default=settings.max_gpu_memory)
    # Other programs may hold part of a card.
    free = [torch.cuda.mem_get_info(gpu)[0] for gpu in range(min(here, len(devices.gpu_bytes)))]
    return min(int(card * settings.cuda_memory_fraction), settings.max_gpu_memory or card, *free)
