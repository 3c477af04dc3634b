"""Finds and checks the adapters of `--lora-adapters`, and sizes the slots that they take turns in."""

import copy
import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shardline.adapters.files import Adapter, digest_of, read_adapter, weights_name
from shardline.adapters.sites import make_room, make_room_for_any
from shardline.memory.plan import PlanSettings
from shardline.models.assembly import Assembly
from shardline.probe import tokenizer
from shardline.probe.places import open_place
from shardline.probe.text import read_templates, read_text_files
from shardline.problems import Problem, Problems, read_file, read_json
from shardline.proto import control_pb2 as control
from shardline.weights.sources.files import ADAPTER_CONFIG, Folder

# Left to themselves, the slots are at most so many, and take at most this share of the budget.
DEFAULT_SLOTS, BUDGET_SHARE = 16, 1 / 8
DEFAULT_RUNTIME_SLOTS = 4
TOKEN_FILES = (tokenizer.FILE, "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")


def read_listed(settings: control.Settings, pool: control.AdapterPool, problems: Problems) -> list[Adapter]:
    """Adds each to the pool's list. `check` reads only their headers."""
    found = []
    for named in settings.adapters:
        with problems.collecting():
            files = open_place(named.source, needs_weights=False)
            name = weights_name(files, named.name)
            if not isinstance(files, Folder) and not settings.plan_only:
                files.fetch(name)
            paths = (files.folder / ADAPTER_CONFIG, files.folder / name)
            found.append(read_adapter(named.name, *paths, files))
            pool.listed.add(name=named.name, config_path=str(paths[0]), weights_path=str(paths[1]))
    if found and not settings.plan_only and not problems:

        def add_digest(listed: control.ListedAdapter) -> None:
            listed.digest = digest_of(Path(listed.config_path), Path(listed.weights_path))

        with ThreadPoolExecutor(settings.cores or 1) as threads:
            list(threads.map(add_digest, pool.listed))
    return found


def read_texts(
    settings: control.Settings, family: str, findings: control.Findings, problems: Problems
) -> None:
    """An adapter was trained with the tokenizer and chat template in its folder, where those differ."""
    pool, base = findings.deployment.adapters, findings.text
    pool.tokens_digest = _tokens_digest(json.loads(base.tokenizer_json))
    pool.template_digest = b"" if settings.chat_template else _digest(base.chat_template.strip())
    # Most adapters of one model have the same files, which are then read once.
    known: dict[object, int | None] = {}
    for listed in pool.listed:
        folder = Path(listed.config_path).parent
        with problems.collecting():
            templates = {} if settings.chat_template else read_templates(folder)
            present = [name for name in TOKEN_FILES if (folder / name).exists()]
            key = (*templates.items(), *(_digest(read_file(folder / name, "tokenizer")) for name in present))
            if key not in known:
                own = _own_text(settings, family, folder, templates, findings, problems)
                known[key] = len(findings.adapter_texts) if own else None
                findings.adapter_texts.extend([own] if own else [])
            if (index := known[key]) is not None:
                listed.text = index


def _own_text(
    settings: control.Settings,
    family: str,
    folder: Path,
    templates: dict[str, str],
    findings: control.Findings,
    problems: Problems,
) -> control.TextFiles | None:
    base, own = findings.text, copy.deepcopy(findings.text)
    if (folder / tokenizer.FILE).exists():
        theirs = read_text_files(
            control.Settings(model_options=settings.model_options), family, folder, problems
        )
        if (
            theirs.tokenizer_json
            and _tokens_digest(json.loads(theirs.tokenizer_json))
            != findings.deployment.adapters.tokens_digest
        ):
            own.tokenizer_path, own.tokenizer_json = theirs.tokenizer_path, theirs.tokenizer_json
        # Trainers often set a padding token, which no prompt has.
        own.special_tokens.update(
            {name: token for name, token in theirs.special_tokens.items() if name != "pad_token"}
        )
    if templates.get("default", base.chat_template).strip() != base.chat_template.strip():
        own.chat_template_path, own.chat_template = str(folder), templates["default"]
        own.ClearField("tool_template")
        own.MergeFrom(control.TextFiles(tool_template=templates.get("tool_use")))
    return None if own == base else own


def check_text_of_unlisted(adapter: Adapter, folder: Path, pool: control.AdapterPool) -> None:
    """The launcher has no memory for another tokenizer, and would prompt the adapter wrongly without."""
    template, file = read_templates(folder).get("default"), folder / tokenizer.FILE
    hint = "List it in `--lora-adapters`, or take those files out of its folder"
    if template and pool.template_digest not in (b"", _digest(template.strip())):
        raise adapter.problem("chat_template", "has another chat template than the model", hint)
    if file.exists() and _tokens_digest(read_json(file, "tokenizer")) != pool.tokens_digest:
        raise adapter.problem(tokenizer.FILE, "has other added tokens than the model", hint)


def fitting(listed: Sequence[Adapter], whole: Assembly, problems: Problems) -> list[Adapter]:
    """Gives the adapters that fit the model. Each other one is a problem of its own."""
    found, targets = [], whole.targets
    for adapter in listed:
        with problems.collecting():
            make_room(control.AdapterPool(), adapter, targets)
            found.append(adapter)
    return found


def pool_for(
    settings: control.Settings,
    listed: Sequence[Adapter],
    assemblies: Sequence[Assembly],
    planned: PlanSettings,
) -> control.AdapterPool:
    sizes = control.AdapterPool(takes_more=settings.runtime_adapters)
    vocabularies = {}
    for assembly in assemblies:
        targets = assembly.targets
        for adapter in listed:
            vocabularies[adapter.name] = make_room(sizes, adapter, targets).vocabulary or assembly.vocabulary
        if settings.runtime_adapters:
            make_room_for_any(sizes, settings.max_adapter_rank, targets)
    for name, vocabulary in vocabularies.items():
        sizes.listed.add(name=name, vocabulary=vocabulary)
    sharers = len(assemblies) if planned.devices.kind == "cpu" else 1
    affordable = int(planned.budget * BUDGET_SHARE) // (sizes.elements * planned.dtype.itemsize * sharers)
    wanted = len(listed) + DEFAULT_RUNTIME_SLOTS * settings.runtime_adapters
    sizes.slots = settings.max_adapters or max(1, min(wanted, DEFAULT_SLOTS, affordable))
    if not settings.runtime_adapters:
        sizes.slots = min(sizes.slots, len(listed))
    return sizes


def record_sizes(sizes: control.AdapterPool, pool: control.AdapterPool) -> None:
    """Completes the deployment's pool, which has the adapters' files."""
    vocabularies = {sized.name: sized.vocabulary for sized in sizes.listed}
    for listed in pool.listed:
        listed.vocabulary = vocabularies.get(listed.name, 0)
    rest = copy.deepcopy(sizes)
    rest.ClearField("listed")
    pool.MergeFrom(rest)


def _tokens_digest(description: object) -> bytes:
    tokens = description.get("added_tokens") if isinstance(description, dict) else None
    if not isinstance(tokens, list) or not all(isinstance(token, dict) for token in tokens):
        raise Problem("tokenizer", tokenizer.FILE, f"`{tokenizer.FILE}` has no list of `added_tokens`")
    return _digest(repr(sorted((str(token.get("id")), str(token.get("content"))) for token in tokens)))


def _digest(content: str | bytes) -> bytes:
    return hashlib.sha256(content.encode(errors="replace") if isinstance(content, str) else content).digest()
