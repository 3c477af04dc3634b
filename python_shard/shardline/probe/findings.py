"""The check that runs before every start. It builds the model exactly as a shard does, and loads nothing."""

import os
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path

import torch

from shardline import pinned
from shardline.memory import host
from shardline.memory import plan as memory
from shardline.models.config import FILE
from shardline.models.loader import ModelLoader
from shardline.probe import adapters, drafts, shared_budget, variants
from shardline.probe.devices import choose_devices
from shardline.probe.generation import Generation, read_generation, read_gguf_generation
from shardline.probe.places import open_place
from shardline.probe.planning import Machine, Planner, budget_of, plan_model
from shardline.probe.quiet import quietly
from shardline.probe.text import read_gguf_text, read_text_files, use_gguf_templates
from shardline.probe.tokenizer.gguf_vocabulary import GgufVocabulary
from shardline.problems import Problem, Problems, problem_message, read_file, read_json
from shardline.proto import control_pb2 as control
from shardline.weights.sources.files import Files, Folder, Listed, NoWeights, OnlyAnAdapter, gguf_variants
from shardline.weights.sources.gguf.model import open_gguf
from shardline.weights.sources.gguf.variants import Variant
from shardline.weights.sources.headers import open_source
from shardline.weights.sources.source import Source
from shardline.weights.sources.wrappers import refuse_adapter

BESIDE_A_CONFIG = ("generation_config.json", "hf_quant_config.json", "quantize_config.json", "README.md")


def examine(settings: control.Settings, resting_bytes: int) -> control.Findings:
    """`resting_bytes` is what our processes hold already."""
    findings, problems = control.Findings(), Problems()
    devices = choose_devices(settings, problems)
    machine = Machine(devices, resting_bytes, cache(lambda: budget_of(settings, devices, resting_bytes)))
    if settings.HasField("shared_budget"):
        machine = shared_budget.settle(settings, machine)
        findings.shared_budget.CopyFrom(settings.shared_budget)
    with problems.collecting():
        if only_config := settings.plan_only and _lone_config(settings.model.model_id):
            _plan_from_config(settings, machine, only_config, findings, problems)
        else:
            _examine_model(settings, machine, findings, problems)
    findings.problems.extend(map(problem_message, problems))
    return findings


def _examine_model(
    settings: control.Settings, machine: Machine, findings: control.Findings, problems: Problems
) -> None:
    files = open_place(settings.model)
    if not isinstance(files, Folder):
        findings.listing.CopyFrom(files.listing)
    weights: Files = files
    if settings.weights_folder:
        weights = Folder(Path(settings.weights_folder).absolute(), files.quant)
    _choose_variant(settings, machine, weights, findings)
    with pinned.recording() as opened:
        source, loader = _read_model(settings, files, weights, problems)
        draft = drafts.open_draft(settings, findings, problems)
        listed = adapters.read_listed(settings, findings.deployment.adapters, problems)
    if alone := next((each for each in problems if isinstance(each, OnlyAnAdapter)), None):
        findings.adapter_base.CopyFrom(alone.base)
        findings.adapter_base.MergeFrom(
            control.ModelSource(
                hub_cache=settings.model.hub_cache or None, fetches_code=settings.model.fetches_code
            )
        )
        return
    _list_files(source, opened, findings)
    if draft:
        findings.draft_files.extend(str(path) for path in draft.source.paths if path not in source.paths)
        findings.files.extend(set(findings.draft_files) - set(findings.files))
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
        if (listed or settings.runtime_adapters) and not problems:
            adapters.read_texts(settings, str(loader.text_config.get("model_type")), findings, problems)
        plan_model(settings, machine, loader, findings, problems, listed, draft)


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
    settings: control.Settings, machine: Machine, path: Path, findings: control.Findings, problems: Problems
) -> None:
    config = read_json(path, "config")
    sections = (each for each in (config, config.get("text_config")) if isinstance(each, dict))
    named = (str(each.get(key)) for each in sections for key in ("dtype", "torch_dtype"))
    dtype = next((name for name in named if name in ("bfloat16", "float16", "float32")), "bfloat16")
    source = Source(paths=[path], config=config, imagined=getattr(torch, dtype))
    loader = ModelLoader.read(source, path.parent, path.parent, settings.model_options, problems)
    findings.from_config = True
    plan_model(settings, machine, loader, findings, problems)


def _choose_variant(
    settings: control.Settings, machine: Machine, weights: Files, findings: control.Findings
) -> None:
    """Sets `weights.gguf_files`, if there are GGUF variants to choose among."""
    if weights.gguf_files or not ((offered := gguf_variants(weights)) or weights.quant):
        return
    tokenizer_bytes: list[int] = []

    def read(variant: Variant) -> variants.Candidate:
        problems = Problems()
        with quietly():
            source = open_gguf(weights, variant.files, problems)
        assert source.gguf and source.config
        metadata = source.gguf.metadata

        def plan() -> variants.Needs:
            with quietly():
                if not tokenizer_bytes:
                    # All variants have one tokenizer, whose problems are reported for the chosen one.
                    with_text = control.Findings()
                    _read_gguf_text(settings, weights, source, with_text, Problems())
                    tokenizer_bytes.append(len(with_text.text.tokenizer_json))
                loader = ModelLoader.read(
                    source, weights.folder, weights.folder, settings.model_options, problems
                )
                planner = Planner(settings, machine, loader, tokenizer_bytes[0], problems)
                problems.raise_first()
                ranks = planner.ranks(machine.devices.shards, planner.settings.quantize)
                found = memory.make_plan(planner.settings, ranks)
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
    return open_place(source, needs_weights=False).folder
