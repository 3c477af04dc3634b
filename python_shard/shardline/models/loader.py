"""Reads a checkpoint's config, finds its family, and builds the model for one rank."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import torch

from shardline import pinned
from shardline.graph.cache import INT4
from shardline.graph.ops import Model
from shardline.models.config import FILE, Config
from shardline.models.families import gemma4
from shardline.models.pooling import Pooling, read_classifier, read_pooling
from shardline.models.registry import ENCODERS, FAMILIES, MAKERS_CLASSES, OMITTED_SIZES, family_of
from shardline.models.rotary import rescaled
from shardline.problems import Problem, Problems, read_json
from shardline.proto import control_pb2 as control
from shardline.weights.checkpoint import Checkpoint
from shardline.weights.formats.on_load import ON_LOAD_METHODS, OWN_METHODS
from shardline.weights.formats.quantization_config import QuantizationConfig, read_quantization_config
from shardline.weights.sharding import ShardPlan
from shardline.weights.sources.source import Source

CACHE_DTYPES = {"": None, "fp8_e4m3fn": torch.float8_e4m3fn, "int8": torch.int8, "int4": INT4}
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
WITHOUT_ROTARY = ("gpt2", "opt", "bloom", "nemotron_h")


class ServedModel(Model, Protocol):
    @property
    def vocabulary(self) -> int: ...

    @property
    def context(self) -> int: ...

    @property
    def context_is_fixed(self) -> bool: ...


@dataclass
class ModelLoader:
    """All that a model is built from, for any rank."""

    source: Source
    folder: Path
    config: dict[str, Any]
    config_file: str
    quantization: QuantizationConfig
    # The flags that reach the model.
    options: control.ModelOptions
    # How many times longer `--rope-factor` makes the context.
    stretch: float = 1.0
    # Present for an embedding model or a reranker.
    pooling: Pooling | None = None
    # A vision tower's preprocessing, as the checkpoint's files give it.
    processor: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def read(
        source: Source,
        folder: Path,
        weights_folder: Path,
        options: control.ModelOptions,
        problems: Problems,
    ) -> "ModelLoader":
        # Weights that describe themselves need no config, and know better than one.
        is_whole = source.gguf or source.imagined
        needed = source.config is None or (not is_whole and pinned.exists(folder / FILE))
        config = (read_json(folder / FILE, "config") if needed else {}) | (source.config or {})
        if source.config == {}:
            problems.raise_first()
        quantization = read_quantization_config(
            config, [] if source.gguf else [folder, weights_folder], problems
        )
        file = FILE if needed else source.paths[0].name
        loader = ModelLoader(source, folder, config, file, quantization, options)
        if not is_whole or options.pooling or loader.is_encoder:
            loader.pooling = read_pooling(folder, config, options.pooling, loader.is_encoder)
        if "vision_config" in config and not options.language_model_only and not is_whole:
            loader.processor = _read_processor(folder)
        if options.rope_scaling:
            with problems.collecting():
                loader = loader._with_rope_scaling(options.rope_scaling, options.rope_factor)
        return loader

    @property
    def text_config(self) -> dict[str, Any]:
        """Of a multimodal checkpoint whose text model is a family of ours, that model's. Else the config."""
        text = self.config.get("text_config")
        if not isinstance(text, dict):
            family = family_of(self.config)
            is_renamed = family in FAMILIES and family != self.config.get("model_type")
            return self.config | {"model_type": family} if is_renamed else self.config
        family = family_of(text, f"{self.config.get('model_type')}_text")
        if family not in FAMILIES:
            return self.config
        tied = {"tie_word_embeddings": True} if self.config.get("tie_word_embeddings") else {}
        return {**OMITTED_SIZES.get(family, {}), **text, **tied, "model_type": family}

    @property
    def _is_wrapped(self) -> bool:
        return "text_config" in self.config and self.text_config is not self.config

    @property
    def own_code(self) -> str | None:
        """The repository's class, if transformers would run that: it does for a known `model_type` too."""
        classes = self.config.get("auto_map") if self.options.trust_remote_code else None
        name = classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None
        makers_class = MAKERS_CLASSES.get(str(self.config.get("model_type")))
        if not isinstance(name, str) or name.rpartition("--")[2] == makers_class:
            return None
        # Exports often keep the key and leave the code behind. `repository--module.Class` lies elsewhere.
        return name if "--" in name or pinned.exists(self.folder / f"{name.partition('.')[0]}.py") else None

    @property
    def is_built_in(self) -> bool:
        """Whether a family of ours computes the model, and not the transformers back end."""
        return str(self.text_config.get("model_type")) in FAMILIES and not self.own_code

    @property
    def is_encoder(self) -> bool:
        return str(self.config.get("model_type")) in ENCODERS and not self.config.get("is_decoder")

    def with_quantize(self, method: str) -> "ModelLoader":
        """The same model under another `--quantize`, which the memory plan may suggest."""
        options = copy.copy(self.options)
        options.quantize = method
        return replace(self, options=options)

    def _with_rope_scaling(self, kind: str, factor: float) -> "ModelLoader":
        family = str(self.text_config.get("model_type"))
        is_bare = family == "granitemoehybrid" and self.text_config.get("position_embedding_type") != "rope"
        if not self.is_built_in or family in WITHOUT_ROTARY or self.config.get("alibi") or is_bare:
            why = (
                "has no rotary positions"
                if self.is_built_in or self.is_encoder
                else "is served through transformers"
            )
            message = f"`--rope-scaling` and `--rope-factor` cannot apply to this model, which {why}"
            raise Problem("arguments", "--rope-scaling", message, "Leave both flags out")
        config = Config(self.text_config)
        if family.startswith("gemma4"):
            config = gemma4.with_rotary(config)
        scaled = rescaled(config, kind, factor)
        whole = self.config | {"text_config": scaled} if self._is_wrapped else scaled
        return replace(self, config=whole, stretch=factor)

    def build(self, plan: ShardPlan, problems: Problems) -> tuple[ServedModel, Checkpoint]:
        """Adds every problem to `problems`, and raises one that leaves no model to speak of."""
        # TGI's names also stand for a checkpoint's own format, whose dense modules are meant to stay so.
        known = OWN_METHODS if self.quantization.method else ON_LOAD_METHODS
        on_load = self.options.quantize if self.options.quantize in known else ""
        cache_dtype = CACHE_DTYPES[self.options.kv_cache_dtype]
        checkpoint = Checkpoint(self.source, plan, problems, self.quantization, on_load, cache_dtype)
        checkpoint.needs_head = not self.pooling or self.pooling.reads_logits
        text = self.text_config
        config = Config(text, self.config_file, path="text_config." if self._is_wrapped else "")
        family = text.get("model_type")
        model: ServedModel
        try:
            if not isinstance(family, str):
                config.refuse("model_type", "the name of a model family")
                config.finish()
            if self.is_encoder:
                model = ENCODERS[str(family)](config, checkpoint)
            elif self.pooling and not self.is_built_in:
                config.refuse(
                    "model_type", "one of Shardline's own families, for a model that embeds or reranks"
                )
                config.finish()
            elif self.is_built_in:
                self._refuse_bidirectional(config)
                decoder = FAMILIES[str(family)](config, checkpoint)
                model = replace(decoder, context=int(decoder.context * self.stretch))
            else:
                model = self._build_on_transformers(config, checkpoint)
        finally:
            for problem in config.problems:
                problems.add(problem)
        if self.pooling and self.pooling.has_classifier:
            self.pooling.layers = read_classifier(checkpoint, Config(text).count("hidden_size", 768))
        # Only a lone rank asks for every tensor.
        checkpoint.tensor_index.report(unused_too=plan.ranks == 1)
        self._check_quantize(checkpoint, on_load)
        return model, checkpoint

    def _refuse_bidirectional(self, text: Config) -> None:
        for config in (text, Config(self.config, self.config_file, text.problems)):
            if not config.flag("is_causal", True):
                config.refuse("is_causal", "true: a model that attends both ways cannot generate text")

    def _build_on_transformers(self, config: Config, checkpoint: Checkpoint) -> ServedModel:
        # Importing transformers takes seconds, which our own families are spared.
        from shardline.models import transformers as transformers_backend

        family = config.values["model_type"]
        try:
            return transformers_backend.build(self.folder, config, checkpoint, self.options.trust_remote_code)
        except Problem as problem:
            if family not in FAMILIES or problem.subject != "model_type":
                raise
            message = (
                f"`auto_map` in `{FILE}` names the repository's own `{self.own_code}`, which "
                f"`--trust-remote-code` selects, but that cannot run here: {problem.__cause__ or problem}"
            )
            hint = f"Leave `--trust-remote-code` out to serve it as a plain `{family}`"
            raise Problem("config", "auto_map", message.partition("\n")[0][:600], hint) from problem

    def _check_quantize(self, checkpoint: Checkpoint, on_load: str) -> None:
        """TGI's values name a checkpoint's own format. That needs no flag, but a wrong one is a mistake."""
        stored = checkpoint.formats.used
        asked = self.options.quantize
        flag = f"`--quantize {asked}`"
        if not asked or self.source.lost != set():
            return
        if stored and not any(asked.startswith(method) for method in stored):
            message = (
                f"{flag} does not fit this checkpoint, which is already quantized with {' and '.join(stored)}"
            )
            checkpoint.problems.add(Problem("arguments", "--quantize", message, "Leave the flag out"))
        elif not stored and not on_load:
            message = f"{flag} needs a checkpoint in that format, and this one is not quantized"
            hint = "`--quantize int8` and `--quantize int4` quantize any checkpoint as it loads"
            checkpoint.problems.add(Problem("arguments", "--quantize", message, hint))


def _read_processor(folder: Path) -> dict[str, Any]:
    """Newer versions of transformers nest the image processor's settings in the processor's."""
    try:
        outer, inner = (
            read_json(folder / name, "config") if pinned.exists(folder / name) else {}
            for name in PROCESSOR_FILES
        )
    except Problem:
        # The tower is then left out for want of them.
        return {}
    nested = outer.get("image_processor")
    return nested if isinstance(nested, dict) else inner
