"""The transformers back end: another family's own code, on our matmuls, KV cache and tensor parallelism."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from shardline import pinned
from shardline.models.config import FILE, MAX_LAYERS, Config
from shardline.models.transformers.attention import IMPLEMENTATION
from shardline.models.transformers.model import TransformersModel
from shardline.problems import Problem, read_file
from shardline.weights.checkpoint import Checkpoint

LAYER_TYPES = {"full_attention", "sliding_attention"}
HINT = "`docs/models.md` lists what can be served"


def build(folder: Path, config: Config, checkpoint: Checkpoint, trust_remote_code: bool) -> TransformersModel:
    family = config.values["model_type"]
    config.count("num_hidden_layers", 1, MAX_LAYERS)
    config.finish()

    def refusal(reason: str, hint: str = HINT) -> Problem:
        return Problem("config", "model_type", f'`model_type` in `{FILE}` is "{family[:80]}", {reason}', hint)

    if family not in transformers.CONFIG_MAPPING and not (
        trust_remote_code and config.values.get("auto_map")
    ):
        if config.values.get("auto_map"):
            hint = "If you have read and trust that code, pass `--trust-remote-code`"
            raise refusal("which needs the repository's own code, and `--trust-remote-code` is not set", hint)
        raise refusal(f"which neither we nor transformers {transformers.__version__} know")
    transformers.logging.set_verbosity_error()
    _refuse_replaced_files(folder)
    try:
        with warnings.catch_warnings(action="ignore"):
            model = TransformersModel(_skeleton(folder, trust_remote_code), checkpoint)
    except Problem:
        raise
    except Exception as error:
        # This is code that we know nothing of, so it can raise anything.
        cause = str(error).strip().partition("\n")[0][:300]
        named = cause if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {cause}"
        raise refusal(f"which cannot be served through transformers: {named}") from error
    _refuse_replaced_files(folder)
    return model


def _refuse_replaced_files(folder: Path) -> None:
    """transformers opens the config and the model's own code by their paths, so pins do not hold for it."""
    for path in pinned.files_in(folder) if pinned.are_in_use() else ():
        if path.name == FILE or path.suffix == ".py":
            with suppress(FileNotFoundError):
                if path.read_bytes() == read_file(path, "file"):
                    continue
            message = f"`{path}` has changed since the server started"
            raise Problem(
                "file", path.name, message, "Start the server again to serve the files as they are now"
            )


def _skeleton(folder: Path, trust_remote_code: bool) -> Any:
    """Gives the model with its buffers computed, and parameters that have only a shape."""
    config: Any = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    _refuse_unservable(config, trust_remote_code)

    def emptied(_: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> Any:
        return (
            parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
        )

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied), no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(
            config,
            trust_remote_code=trust_remote_code,
            attn_implementation=IMPLEMENTATION,
            dtype=torch.float32,
        )
    if any(isinstance(module, torch.nn.Conv1d) for module in model.modules()):
        raise NotImplementedError("it has recurrent or convolutional layers")
    return model.eval()


def _refuse_unservable(config: Any, trust_remote_code: bool) -> None:
    own_class = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if config.is_encoder_decoder or not (
        own_class or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise NotImplementedError("it is no decoder-only language model")
    if config.get_text_config() is not config:
        raise NotImplementedError("it is multimodal")
    if others := set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES:
        raise NotImplementedError(f"it has layers of the type {', '.join(sorted(others))}")
    if not getattr(config, "is_causal", True):
        raise NotImplementedError("`is_causal` is false")
    for scaling in ("dynamic", "longrope"):
        if f"'{scaling}'" in str(getattr(config, "rope_parameters", None)):
            raise NotImplementedError(f"its {scaling} rotary scaling would let one request change another's")
