"""Reads an adapter's config and the names of its tensors. Whatever we would not apply is refused."""

import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardline import pinned
from shardline.problems import Problem, read_json, unreadable
from shardline.weights.sources.files import ADAPTER_CONFIG, Files, Folder
from shardline.weights.sources.headers import read_header
from shardline.weights.sources.source import StoredTensor
from shardline.weights.tensor_index import FLOATS

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MERGE_HINT = "Merge it into its base model with PEFT's `merge_and_unload()`, and serve the result"
# These ways to start the training leave the base weights as they are. PiSSA, OLoRA, CorDA and LoftQ do not.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
# Most of PEFT's variants have a key of one of these forms.
VARIANT_KEY = re.compile(r"use_.*|.*_config|alora_invocation_tokens|layer_replication")
SERVED_VARIANTS = ("use_rslora", "use_dora", "eva_config", "loftq_config", "corda_config", "runtime_config")
# Each tensor has a role in its module. Some tools leave the adapter's name, `default`, in the keys.
ROLES = {
    "A": r"lora_A(\.default)?\.weight",
    "B": r"lora_B(\.default)?\.weight",
    "B bias": r"lora_B(\.default)?\.bias",
    "embedding A": r"lora_embedding_A(\.default)?",
    "embedding B": r"lora_embedding_B(\.default)?",
    "magnitude": r"lora_magnitude_vector(\.default)?(\.weight)?",
    "tokens": r"(token_adapter\.)?trainable_tokens_delta(\.default)?",
    "weight": r"(token_adapter\.)?(base_layer\.|modules_to_save\.(default\.)?)?weight",
    "bias": r"(base_layer\.|modules_to_save\.(default\.)?)?bias",
}
KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?:"
    + "|".join(f"(?P<role{index}>{pattern})" for index, pattern in enumerate(ROLES.values()))
    + ")"
)
# Beside a resized table that was trained whole, PEFT saves it once more, and the frozen one that it replaces.
SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.(default\.)?(?=(weight|bias)$)")
# A model's class decides which of these its modules' names begin with.
WRAPPERS = re.compile(r"^((model|language_model|text_model|transformer|decoder|bert|roberta)\.)+")


def canonical(module: str) -> str:
    """Gives the name that a module has in whichever class it was trained, and in its checkpoint."""
    return WRAPPERS.sub("", module).replace(".block_sparse_moe.", ".mlp.").replace("._orig_mod.", ".")


@dataclass
class Module:
    # As PEFT names it, which is what the config's patterns match.
    name: str
    tensors: dict[str, StoredTensor] = field(default_factory=dict)


@dataclass
class Adapter:
    name: str
    config: dict[str, Any]
    # They are keyed by their canonical names.
    modules: dict[str, Module]

    def problem(self, subject: str, complaint: str, hint: str = MERGE_HINT) -> Problem:
        return Problem("adapter", subject, f"the adapter `{self.name}` {complaint}", hint)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank, alpha = (
            self._by_pattern(patterns, key, module)
            for patterns, key in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha"))
        )
        if rank != int(rank) or rank < 1:
            raise self.problem("r", f"has a rank of {rank} for `{module}` in `{ADAPTER_CONFIG}`", "")
        return int(rank), alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _by_pattern(self, patterns_key: str, key: str, module: str) -> float:
        """The first pattern that matches the end of the name wins."""
        patterns = self.config.get(patterns_key) or {}
        try:
            matching = (value for end, value in patterns.items() if re.match(rf"(.*\.)?({end})$", module))
            value = next(matching, self.config.get(key, 8))
        except (re.error, AttributeError) as error:
            raise self.problem(patterns_key, f"has a `{patterns_key}` that cannot be read", "") from error
        if type(value) not in (int, float) or not math.isfinite(value):
            raise self.problem(key, f"has no number as `{key}` for `{module}` in `{ADAPTER_CONFIG}`", "")
        return float(value)


def weights_name(files: Files, name: str) -> str:
    names = files.names()
    if ADAPTER_CONFIG not in names:
        message = f"the adapter `{name}` has no `{ADAPTER_CONFIG}` in `{files.id}`"
        raise Problem(
            "adapter", ADAPTER_CONFIG, message, "Name the folder that PEFT's `save_pretrained` wrote"
        )
    return next((each for each in WEIGHT_FILES if each in names), WEIGHT_FILES[0])


def read_adapter(name: str, config_path: Path, weights_path: Path, files: Files | None = None) -> Adapter:
    """`files` can read the header of weights that are still on the hub."""
    try:
        adapter = Adapter(name, read_json(config_path, "adapter"), {})
        header = read_header(files or Folder(weights_path.parent), weights_path.name)
        for damage in header.damage:
            raise damage
    except Problem as problem:
        message = f"the adapter `{name}` cannot be read: {problem.message}"
        raise Problem("adapter", problem.subject, message, problem.hint) from problem
    _check_config(adapter)
    names = {tensor.name for tensor in header.tensors}
    for tensor in header.tensors:
        if SPARE_COPY.search(tensor.name) and SPARE_COPY.sub(".", tensor.name) in names:
            continue
        key = KEY.fullmatch(tensor.name)
        if not key or tensor.dtype not in FLOATS:
            raise adapter.problem(tensor.name, f"has the tensor `{tensor.name}`, which cannot be applied")
        role = next(role for index, role in enumerate(ROLES) if key[f"role{index}"])
        module = adapter.modules.setdefault(canonical(key["module"]), Module(key["module"]))
        if module.tensors.setdefault(role, tensor) is not tensor:
            raise adapter.problem(tensor.name, f"has `{tensor.name}` twice, under different names")
    if not adapter.modules:
        hint = "A trainer that shards the model must gather it before saving"
        raise adapter.problem(weights_path.name, f"has no tensors in `{weights_path.name}`", hint)
    return adapter


def _check_config(adapter: Adapter) -> None:
    config = adapter.config
    refused = [key for key, value in config.items() if value and VARIANT_KEY.fullmatch(key)]
    refused = [key for key in refused if key not in SERVED_VARIANTS]
    if config.get("peft_type", "LORA") != "LORA":
        refused.insert(0, "peft_type")
    if config.get("init_lora_weights") not in PLAIN_STARTS:
        refused.insert(0, "init_lora_weights")
    for key in refused:
        value = json.dumps(config[key])[:60]
        raise adapter.problem(key, f"has `{key}` as {value} in `{ADAPTER_CONFIG}`, which cannot be applied")


def digest_of(config_path: Path, weights_path: Path) -> bytes:
    digest = hashlib.sha256()
    for path in (config_path, weights_path):
        try:
            with pinned.open_file(path) as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
        except OSError as error:
            raise unreadable(path, "adapter", error) from error
    return digest.digest()
