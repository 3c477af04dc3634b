"""The check that runs before every start. It builds the model exactly as a shard does, and loads nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from loguru import logger

from shardline import pinned
from shardline.arithmetic import ceil_div
from shardline.graph.trace import trace
from shardline.memory import host, placement
from shardline.memory import plan as memory
from shardline.memory.devices import Devices
from shardline.memory.request_share import RequestShare
from shardline.models.config import FILE
from shardline.models.loader import ModelLoader, ServedModel
from shardline.probe import variants
from shardline.probe.devices import choose_devices, graph_batches
from shardline.probe.generation import Generation, read_generation, read_gguf_generation
from shardline.probe.text import read_gguf_text, read_text_files, use_gguf_templates
from shardline.probe.tokenizer.gguf_vocabulary import GgufVocabulary
from shardline.problems import Problem, Problems, problem_message, read_file, read_json
from shardline.proto import control_pb2 as control
from shardline.weights.checkpoint import Checkpoint
from shardline.weights.sharding import ShardPlan
from shardline.weights.sources.files import (
    Files,
    Folder,
    Listed,
    NoWeights,
    gguf_variants,
    is_hub_id,
    open_local,
    split_quant,
)
from shardline.weights.sources.gguf.model import open_gguf
from shardline.weights.sources.gguf.variants import Variant
from shardline.weights.sources.headers import open_source
from shardline.weights.sources.source import Source
from shardline.weights.sources.wrappers import refuse_adapter

if TYPE_CHECKING:
    from shardline.weights.sources.hub import HubModel

# Measured: what the launcher's parsed tokenizer holds for each byte of its JSON.
TOKENIZER_BYTES_PER_BYTE = 18
BESIDE_A_CONFIG = ("generation_config.json", "hf_quant_config.json", "quantize_config.json", "README.md")
# This has an entry for each `_quietly` that is open.
_QUIET: list[bool] = []


@dataclass(frozen=True)
class _Machine:
    devices: Devices
    resting_bytes: int
    # It is measured once, so that the variant that is found to fit does fit.
    budget: Callable[[], int]


def examine(settings: control.Settings, resting_bytes: int) -> control.Findings:
    """`resting_bytes` is what our processes hold already."""
    findings, problems = control.Findings(), Problems()
    devices = choose_devices(settings, problems)
    machine = _Machine(devices, resting_bytes, cache(lambda: _budget(settings, devices, resting_bytes)))
    with problems.collecting():
        if only_config := settings.plan_only and _lone_config(settings.model.model_id):
            _plan_from_config(settings, machine, only_config, findings, problems)
        else:
            _examine_model(settings, machine, findings, problems)
    findings.problems.extend(map(problem_message, problems))
    return findings


def _examine_model(
    settings: control.Settings, machine: _Machine, findings: control.Findings, problems: Problems
) -> None:
    files = _open(settings.model)
    if not isinstance(files, Folder):
        findings.listing.CopyFrom(files.listing)
    weights: Files = files
    if settings.weights_folder:
        weights = Folder(Path(settings.weights_folder).absolute(), files.quant)
    _choose_variant(settings, machine, weights, findings)
    with pinned.recording() as opened:
        source, loader = _read_model(settings, files, weights, problems)
    _list_files(source, opened, findings)
    deployment = findings.deployment
    deployment.config_folder = str(files.folder)
    deployment.weights_path = str(weights.description if isinstance(weights, Listed) else weights.folder)
    deployment.listed_files.extend(map(str, weights.paths) if isinstance(weights, Listed) else ())
    deployment.model_options.CopyFrom(settings.model_options)
    if weights.gguf_files:
        deployment.is_gguf = True
        deployment.weights_path = str(weights.folder / weights.gguf_files[0])
        generation = _read_gguf_text(settings, files, source, findings, problems)
    else:
        with problems.collecting():
            family = str(loader.text_config.get("model_type")) if loader else ""
            findings.text.CopyFrom(read_text_files(settings, family, _tokenizer(settings, files), problems))
        generation = read_generation(settings, files.folder, loader.config if loader else {}, problems)
    findings.text.end_ids.extend(generation.end_ids)
    findings.text.sampling_defaults.update(generation.request_defaults)
    findings.generation_rules.CopyFrom(generation.rules)
    if loader and any(isinstance(each, NoWeights) for each in problems):
        if settings.plan_only:
            _plan_from_config(settings, machine, files.folder / FILE, findings, problems)
    elif loader:
        _plan(settings, machine, loader, findings, problems)


def _lone_config(model_id: str) -> Path | None:
    """Gives the config that is named, or that a folder holds with no weights and no tokenizer."""
    path = Path(model_id).expanduser()
    if path.is_dir():
        names = {each.name for each in path.iterdir() if not each.name.startswith(".")}
        return path / FILE if FILE in names and names <= {FILE, *BESIDE_A_CONFIG} else None
    if path.suffix == ".json" and path.is_file() and "model_type" in read_json(path, "file"):
        return path
    return None


def _plan_from_config(
    settings: control.Settings, machine: _Machine, path: Path, findings: control.Findings, problems: Problems
) -> None:
    config = read_json(path, "config")
    sections = (each for each in (config, config.get("text_config")) if isinstance(each, dict))
    named = (str(each.get(key)) for each in sections for key in ("dtype", "torch_dtype"))
    dtype = next((name for name in named if name in ("bfloat16", "float16", "float32")), "bfloat16")
    source = Source(paths=[path], config=config, imagined=getattr(torch, dtype))
    loader = ModelLoader.read(source, path.parent, path.parent, settings.model_options, problems)
    findings.from_config = True
    _plan(settings, machine, loader, findings, problems)


def _choose_variant(
    settings: control.Settings, machine: _Machine, weights: Files, findings: control.Findings
) -> None:
    """Sets `weights.gguf_files`, if there are GGUF variants to choose among."""
    if weights.gguf_files or not ((offered := gguf_variants(weights)) or weights.quant):
        return
    tokenizer_bytes: list[int] = []

    def read(variant: Variant) -> variants.Candidate:
        problems = Problems()
        with _quietly():
            source = open_gguf(weights, variant.files, problems)
        assert source.gguf and source.config
        metadata = source.gguf.metadata

        def plan() -> variants.Needs:
            with _quietly():
                if not tokenizer_bytes:
                    # All variants have one tokenizer, whose problems are reported for the chosen one.
                    with_text = control.Findings()
                    _read_gguf_text(settings, weights, source, with_text, Problems())
                    tokenizer_bytes.append(len(with_text.text.tokenizer_json))
                loader = ModelLoader.read(
                    source, weights.folder, weights.folder, settings.model_options, problems
                )
                _, planned, build_ranks = _prepare(settings, machine, loader, tokenizer_bytes[0], problems)
                problems.raise_first()
                found = memory.make_plan(planned, build_ranks(machine.devices.shards, planned.quantize))
            return variants.Needs(found.needed_bytes, found.fits)

        # A repository is one model's, whatever its files call it. A folder may hold fine-tunes side by side.
        name = str(metadata.get("general.name")) if isinstance(weights, Folder) else ""
        sizes = [source.config[key] for key in ("model_type", "num_hidden_layers", "hidden_size")]
        return variants.Candidate((name, *sizes), plan)

    chosen, compared = variants.choose(weights, offered, read, lists_all=settings.plan_only)
    weights.gguf_files = chosen.files
    findings.variants.extend(compared)
    if not isinstance(weights, Folder):
        findings.listing.gguf_files.extend(chosen.files)


def _read_gguf_text(
    settings: control.Settings, files: Files, source: Source, findings: control.Findings, problems: Problems
) -> Generation:
    if not source.gguf or not source.config:
        return Generation([], {}, control.GenerationRules())
    metadata, end_ids = source.gguf.metadata, []
    with problems.collecting():
        vocabulary = GgufVocabulary(metadata)
        if settings.tokenizer:
            family = source.config["model_type"]
            findings.text.CopyFrom(read_text_files(settings, family, _tokenizer(settings, files), problems))
            if not findings.text.HasField("chat_template"):
                use_gguf_templates(findings.text, metadata)
        else:
            findings.text.CopyFrom(read_gguf_text(settings, metadata, vocabulary, problems))
        # `--tokenizer` is the way around a vocabulary that cannot be read.
        with suppress(Problem) if settings.tokenizer else nullcontext():
            end_ids = vocabulary.end_ids()
    return read_gguf_generation(settings, metadata, end_ids, problems)


def _read_model(
    settings: control.Settings, files: Files, weights: Files, problems: Problems
) -> tuple[Source, ModelLoader | None]:
    """Opens every file that a shard will, if it is on this host."""
    source, loader = Source(lost=None), None
    with problems.collecting():
        source = open_source(weights, problems, files.folder)
        if not settings.model_options.ignore_adapter and not source.gguf:
            refuse_adapter(source, [files, weights])
    if weights.gguf_files and not source.gguf:
        return source, None
    with problems.collecting():
        loader = ModelLoader.read(source, files.folder, weights.folder, settings.model_options, problems)
        if loader.options.trust_remote_code and not loader.is_built_in:
            for path in filter(Path.is_file, files.folder.glob("*.py")):
                read_file(path, "file")
    return source, loader


def _list_files(source: Source, opened: dict[Path, os.stat_result], findings: control.Findings) -> None:
    findings.needs_download = not all(path.exists() for path in source.paths)
    findings.files.extend(map(str, dict.fromkeys([*opened, *source.paths])))
    for path, found in opened.items():
        stamp = findings.file_stamps[str(path)]
        stamp.bytes = found.st_size
        stamp.modified_ns = found.st_mtime_ns
        stamp.changed_ns = found.st_ctime_ns
    findings.page_cache_bytes = host.free_bytes()


def _open(source: control.ModelSource, needs_weights: bool = True) -> "Folder | HubModel":
    if is_hub_id(source.model_id):
        # Only a hub model needs an HTTP client, which is slow to import.
        from shardline.weights.sources.hub import HubModel

        return HubModel(source, needs_weights)
    place, quant = split_quant(source.model_id)
    path = Path(place).expanduser()
    if not path.exists():
        kind = "file" if path.suffix in (".json", ".gguf") else "folder"
        raise Problem("file", str(path), f"the {kind} `{path}` does not exist")
    if source.revision:
        logger.warning(f"`--revision` has no effect, since `{path}` is not on the hub")
    return open_local(path, quant)


def _tokenizer(settings: control.Settings, files: Files) -> Path:
    if not settings.tokenizer:
        return files.folder
    if Path(settings.tokenizer).is_file():
        return Path(settings.tokenizer)
    source = control.ModelSource(
        model_id=settings.tokenizer,
        hub_cache=settings.model.hub_cache,
        fetches_code=settings.model.fetches_code,
    )
    return _open(source, needs_weights=False).folder


@contextmanager
def _quietly() -> Iterator[None]:
    """Drops the log lines of a model that is built only to be measured."""
    _QUIET.append(True)
    logger.disable("shardline")
    try:
        yield
    finally:
        _QUIET.pop()
        if not _QUIET:
            logger.enable("shardline")


def _prepare(
    settings: control.Settings,
    machine: _Machine,
    loader: ModelLoader,
    tokenizer_bytes: int,
    problems: Problems,
) -> tuple[ServedModel, memory.PlanSettings, Callable[[int, str], list[memory.Rank]]]:
    """Gives the model, the plan's settings, and a maker of ranks by shard count and `--quantize`."""
    devices, resting_bytes = machine.devices, machine.resting_bytes
    # One rank alone meets every tensor, even where the shard count is a problem too.
    model, whole = loader.build(ShardPlan(0, 1), problems)
    with problems.collecting():
        _check_limits(settings, model)

    @cache
    def build_ranks(shards: int, quantize: str) -> list[memory.Rank]:
        """This host's."""
        here, uneven = divmod(shards, settings.hosts or 1)
        if uneven:
            raise Problem("arguments", "--num-shard", f"{settings.hosts} hosts cannot share {shards} shards")
        if (shards, quantize) == (1, loader.options.quantize):
            return [memory.Rank(whole.weights, trace(model, 1))]
        with _quietly():
            built = (
                loader.with_quantize(quantize).build(ShardPlan(rank, shards), Problems())
                for rank in range(settings.host * here, (settings.host + 1) * here)
            )
            return [memory.Rank(checkpoint.weights, trace(part, shards)) for part, checkpoint in built]

    requests = settings.max_concurrent_requests or memory.DEFAULT_CONCURRENT_REQUESTS[devices.kind]
    planned = memory.PlanSettings(
        devices=devices,
        quantize=loader.options.quantize,
        may_quantize=not whole.formats.used,
        dtype=_dtype(settings, devices, whole, loader),
        context=max(model.context, settings.max_input_tokens + 1),
        budget=machine.budget(),
        host_budget=settings.max_cpu_memory or host.free_bytes() + resting_bytes,
        shared_bytes=resting_bytes + TOKENIZER_BYTES_PER_BYTE * tokenizer_bytes,
        request_share=RequestShare(
            0 if settings.host else settings.max_request_memory or None,
            requests,
            model.vocabulary,
        ),
        sequences=min(settings.max_sequences, requests) or None,
        input_flag=settings.input_flag,
        input_tokens=settings.max_input_tokens or None,
        total_tokens=settings.max_total_tokens or None,
        step_tokens=settings.max_step_tokens or None,
        cache_tokens=settings.max_cache_tokens or None,
    )
    return model, planned, build_ranks


def _plan(
    settings: control.Settings,
    machine: _Machine,
    loader: ModelLoader,
    findings: control.Findings,
    problems: Problems,
) -> None:
    deployment, devices = findings.deployment, machine.devices
    model, planned, build_ranks = _prepare(
        settings, machine, loader, len(findings.text.tokenizer_json), problems
    )
    findings.vocabulary = model.vocabulary
    ranks = build_ranks(devices.shards, loader.options.quantize)
    if limit := ranks[0].graph.rotary_limit:
        findings.rotary_limit.tokens = limit.tokens
        findings.rotary_limit.recomputes = limit.recomputes
    plan = memory.make_plan(planned, ranks)
    # Without the headers or the GPUs, the sizes are guesses, and the real problem is known already.
    if loader.source.lost != set() or not planned.budget:
        return
    if settings.offload and not plan.fits:
        plan = placement.place(planned, ranks)
    findings.plan.CopyFrom(plan.report)
    unused = placement.unused_ram(planned, ranks, plan)
    findings.plan.spare_request_bytes = planned.request_share.spare_bytes(plan.capacity.positions, unused)
    deployment.offloaded.update(plan.offloaded)
    if settings.offload_dir:
        deployment.offload_dir = str(Path(settings.offload_dir).expanduser().absolute())
    deployment.device = devices.kind
    deployment.shards = devices.shards
    deployment.gpus = len(devices.gpu_bytes)
    deployment.hosts = settings.hosts
    deployment.host = settings.host
    deployment.kernels = devices.backend.name
    deployment.multi_step_decoding = devices.backend.uses_multi_step_decoding
    deployment.collective = devices.collective
    deployment.dtype = str(planned.dtype).removeprefix("torch.")
    deployment.cores = min(settings.cores, host.cores())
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
    _choose_for_gpus(settings, devices, planned.budget, deployment)
    if not plan.fits:
        raise memory.refusal(planned, plan, build_ranks, placement.place, settings.offload)
    if devices.kind == "cuda" and (settings.max_cpu_memory or plan.offloaded):
        placement.check_host(planned, ranks, plan)
    if plan.offloaded:
        placement.check_disk(deployment, ranks, planned)
    if not (planned.total_tokens or planned.cache_tokens) and plan.capacity.positions < model.context:
        reason = "more would leave less room for weights" if plan.offloaded else "no more fit"
        logger.warning(
            f"Requests may have {plan.capacity.positions} of the model's {model.context} tokens: {reason}"
        )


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
        deployment.cache_blocks = max(deployment.cache_blocks, min(maximum, asked or maximum))
        if not devices.has_bfloat16:
            deployment.warnings.append(
                f"This GPU is below sm_80, so it runs the slower `{devices.backend.name}` kernels, "
                f"in {deployment.dtype}"
            )
    for warning in deployment.warnings:
        logger.warning(warning)


def _check_limits(settings: control.Settings, model: ServedModel) -> None:
    flag = "--max-total-tokens" if settings.max_total_tokens else settings.input_flag
    asked = settings.max_total_tokens or settings.max_input_tokens + 1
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


def _budget(settings: control.Settings, devices: Devices, resting_bytes: int) -> int:
    if devices.kind == "cpu":
        if settings.HasField("max_gpu_memory") or settings.cuda_memory_fraction < 1:
            logger.warning("`--max-gpu-memory` and `--cuda-memory-fraction` have no effect on a CPU")
        return settings.max_cpu_memory or host.free_bytes() + resting_bytes
    here = devices.shards // (settings.hosts or 1)
    card = min(devices.gpu_bytes[:here], default=settings.max_gpu_memory)
    # Other programs may hold part of a card.
    free = [torch.cuda.mem_get_info(gpu)[0] for gpu in range(min(here, len(devices.gpu_bytes)))]
    return min(int(card * settings.cuda_memory_fraction), settings.max_gpu_memory or card, *free)
