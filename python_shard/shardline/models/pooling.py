"""Embedding models and rerankers: how the last hidden states become one result for a sequence.

sentence-transformers' files say how, and so does a classifier's head. `--pooling` overrules both.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardline import pinned
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.models.config import Config
from shardline.models.decoder import Decoder
from shardline.problems import Problem, read_json, read_json_list
from shardline.proto import control_pb2 as control
from shardline.weights.checkpoint import Checkpoint
from shardline.weights.handles import Slice, Vector
from shardline.weights.sources.files import STANDARD_FILES, Folder, is_inside
from shardline.weights.sources.headers import read_header
from shardline.weights.sources.source import StoredTensor

MODULES_FILE = "modules.json"
# These are the modes, with their keys in older files. Several are laid side by side, in this order.
MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
FLAG_MODES = {"cls": "cls", "mean": "mean", "last": "lasttoken", "yes-no": "lasttoken"}
FLAG_HINT = "`--pooling` says how to pool in their place"
DENSE_ACTIVATIONS = {"Tanh": True, "Identity": False}
SCORE_ACTIVATIONS = {"Sigmoid": True, "Identity": False}


@dataclass(frozen=True)
class Dense:
    """A small layer after the pooling, which runs on the host."""

    weight: StoredTensor
    bias: StoredTensor | None
    has_tanh: bool

    @property
    def vectors(self) -> list[Vector]:
        outputs, inputs = self.weight.shape
        slices = [Slice(self.weight, range(outputs), range(inputs))]
        slices += [Slice(self.bias, range(1), range(self.bias.shape[0]))] if self.bias else []
        return [Vector((each,), len(each.outputs) * len(each.inputs)) for each in slices]


@dataclass
class Pooling:
    modes: list[str]
    # What the launcher must know.
    message: control.Pooling
    layers: list[Dense] = field(default_factory=list)
    # Whether the checkpoint's own classifier follows.
    has_classifier: bool = False
    # A yes-or-no reranker's score is the logit of the first of these tokens, less that of any second.
    reads_logits: bool = False
    answer_ids: list[int] = field(default_factory=list)
    # This is the length that sentence-transformers cuts texts to.
    max_tokens: int | None = None

    @property
    def needs_every_token(self) -> bool:
        return self.modes not in (["cls"], ["lasttoken"])


@dataclass(frozen=True)
class WithoutHead:
    """Its "logits" are the last hidden states."""

    decoder: Decoder

    def hidden(self, ops: Ops) -> Value:
        return self.decoder.hidden(ops)

    def logits(self, ops: Ops, hidden: Value) -> Value:
        return self.decoder.last_hidden(ops, hidden)


def read_pooling(folder: Path, config: Mapping[str, Any], flag: str, is_encoder: bool) -> Pooling | None:
    """Gives `None` for a model that generates."""
    classes = config.get("architectures")
    is_classifier = isinstance(classes, list) and any(
        str(each).endswith("ForSequenceClassification") for each in classes
    )
    has_modules = pinned.exists(folder / MODULES_FILE)
    if flag == "none" or not (flag or is_classifier or has_modules):
        if is_encoder:
            message = f"this model generates no text, and has no `{MODULES_FILE}` to say how it embeds"
            raise Problem("config", "--pooling", message, "Give `--pooling cls` or `--pooling mean`")
        return None
    pooling = Pooling([], control.Pooling(two_way=is_encoder))
    if flag:
        pooling.modes, pooling.reads_logits = [FLAG_MODES[flag]], flag == "yes-no"
        pooling.message.normalizes = not pooling.reads_logits
    elif has_modules:
        _read_modules(folder, pooling)
    if is_classifier and not pooling.modes:
        pooling.modes, pooling.has_classifier = ["cls" if is_encoder else "lasttoken"], True
    if not pooling.modes or (pooling.reads_logits and is_encoder):
        source = "`--pooling`" if flag else f"`{MODULES_FILE}`"
        raise Problem("config", "--pooling", f"{source} gives no way to pool that this model has", FLAG_HINT)
    _read_settings(folder, config, pooling)
    return pooling


def _read_modules(folder: Path, pooling: Pooling) -> None:
    for module in read_json_list(folder / MODULES_FILE, "config"):
        kind, place = (str(module.get(key)) if isinstance(module, dict) else "" for key in ("type", "path"))
        name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        if name == "Transformer" and not place:
            continue
        if name == "Normalize" and pooling.modes:
            pooling.message.normalizes = True
            continue
        is_in_order = not pooling.message.normalizes and bool(pooling.modes) == (name == "Dense")
        if name not in ("Pooling", "Dense", "LogitScore") or not is_in_order or not is_inside(place):
            message = f"`{MODULES_FILE}` has the module `{kind[:100]}`, which cannot be applied at its place"
            raise Problem("config", MODULES_FILE, message, FLAG_HINT)
        config = Config(read_json(folder / place / "config.json", "config"), f"{place}/config.json")
        if name == "Pooling":
            pooling.modes = _modes(config)
            pooling.message.leaves_prompt_out = not config.flag("include_prompt", True)
        elif name == "Dense":
            pooling.layers.append(_dense(folder / place, config))
        else:
            keys = [
                "true_token_id",
                *(["false_token_id"] if config.values.get("false_token_id") is not None else []),
            ]
            pooling.modes, pooling.reads_logits = ["lasttoken"], True
            pooling.answer_ids = [config.count(key, minimum=0) for key in keys]
        config.finish()


def _modes(config: Config) -> list[str]:
    named = config.values.get("pooling_mode")
    if not named:
        return [mode for mode, key in MODES.items() if config.flag(key, False)] or ["mean"]
    modes = named if isinstance(named, list) else [named]
    return config.with_values(pooling_mode=modes).choices(
        "pooling_mode", modes, {mode: mode for mode in MODES}
    )


def _dense(folder: Path, config: Config) -> Dense:
    name = next((each for each in STANDARD_FILES[::2] if pinned.exists(folder / each)), STANDARD_FILES[0])
    tensors = {tensor.name: tensor for tensor in read_header(Folder(folder), name).tensors}
    shape = (config.count("out_features"), config.count("in_features"))
    wanted = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if config.flag("bias", True) else {})
    if {key: tensor.shape for key, tensor in tensors.items()} != wanted or config.values.get("use_residual"):
        message = f"`{folder.name}/{name}` is not the plain dense layer that its config describes"
        raise Problem("tensor", folder.name, message, FLAG_HINT)
    return Dense(
        tensors["linear.weight"],
        tensors.get("linear.bias"),
        _activation(config, "activation_function", "Tanh", DENSE_ACTIVATIONS),
    )


def _activation(config: Config, key: str, default: str, options: Mapping[str, bool]) -> bool:
    """The files name torch's class, with its module."""
    name = str(config.values.get(key) or default).rpartition(".")[2]
    return config.with_values(**{key: name}).choice(key, default, options)


def _read_settings(folder: Path, model_config: Mapping[str, Any], pooling: Pooling) -> None:
    module, whole, tokenizer = (
        Config(read_json(folder / name, "config") if pinned.exists(folder / name) else {}, name)
        for name in (
            "sentence_bert_config.json",
            "config_sentence_transformers.json",
            "tokenizer_config.json",
        )
    )
    message = pooling.message
    # A tokenizer with no limit has a huge number here.
    stated = tokenizer.values.get("model_max_length")
    pooling.max_tokens = module.optional_count("max_seq_length") or (
        stated if type(stated) is int and 0 < stated < 1 << 30 else None
    )
    message.lowers_case = module.flag("do_lower_case", False)
    message.prompts.update(
        {name: text for name, text in whole.section("prompts").values.items() if isinstance(text, str)}
    )
    if default := whole.values.get("default_prompt_name"):
        message.default_prompt = whole.choice(
            "default_prompt_name", str(default), message.prompts or {"": ""}
        )
    message.reranks = (
        pooling.has_classifier or pooling.reads_logits or whole.values.get("model_type") == "CrossEncoder"
    )
    own = model_config.get("sentence_transformers")
    named = (own.get("activation_fn") if isinstance(own, dict) else None) or model_config.get(
        "sbert_ce_default_activation_function"
    )
    with_older = whole if whole.values.get("activation_fn") else whole.with_values(activation_fn=named)
    message.takes_sigmoid = message.reranks and _activation(
        with_older, "activation_fn", "Sigmoid", SCORE_ACTIVATIONS
    )
    message.uses_template = pooling.reads_logits
    message.skips_prefixes = pooling.modes == ["lasttoken"] and not message.two_way
    message.method = "yes or no" if pooling.reads_logits else " and ".join(pooling.modes)
    module.finish()
    whole.finish()


def read_classifier(checkpoint: Checkpoint, width: int) -> list[Dense]:
    """A reranker's head has one output."""
    tensors = checkpoint.tensor_index
    names = ["score"]
    if checkpoint.has("classifier.out_proj.weight"):
        names = ["classifier.dense", "classifier.out_proj"]
    elif checkpoint.has("classifier.weight"):
        names = [checkpoint.first_of("bert.pooler.dense", "pooler.dense"), "classifier"]
    if (labels := tensors.shape(f"{names[-1]}.weight")[:1]) not in ((1,), ()):
        message = (
            f"this is a classifier with {labels[0]} labels, and only a reranker, with one, can be served"
        )
        raise Problem("config", "architectures", message)
    layers = []
    for name in names:
        is_last = name == names[-1]
        outputs = 1 if is_last else width
        weight = tensors.find(f"{name}.weight", (outputs, width))
        bias = tensors.find(f"{name}.bias", (outputs,)) if checkpoint.has(f"{name}.bias") else None
        layers += [Dense(weight, bias, has_tanh=not is_last)] if weight else []
    return layers
