"""Makes transformers' model of a config, with its buffers computed and parameters that have only a shape."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

# Mamba-2's torch code pads to whole chunks, and holds `[chunk, chunk, heads, state]`. Any size is exact.
MAX_SCAN_CHUNK = 16


class Skeletons:
    def __init__(self, place: Path, trust_remote_code: bool) -> None:
        """`place` is a model's folder, or a config file."""
        self._trust_remote_code = trust_remote_code
        self._config: Any = transformers.AutoConfig.from_pretrained(
            place, trust_remote_code=trust_remote_code
        )
        self._kind = self._auto_class()
        self.text_config: Any = self._config.get_text_config(decoder=True)
        if not getattr(self.text_config, "is_causal", True):
            raise NotImplementedError("`is_causal` is false")

    def make(self, attention: str, max_window: int = 0) -> Any:
        """`attention` is an `attn_implementation`.

        With `max_window`, a short sequence outgrows the window.
        """
        try:
            return self._make(attention, max_window)
        except ImportError:
            # A wrapper's towers may need packages that its text model does not, as Gemma 3n's need timm.
            if self.text_config is self._config:
                raise
            self._config, self._kind = self.text_config, transformers.AutoModelForCausalLM
            return self._make(attention, max_window)

    def _make(self, attention: str, max_window: int) -> Any:
        config = copy.deepcopy(self._config)
        text = config.get_text_config(decoder=True)
        if max_window and (vars(text).get("sliding_window") or 0) > max_window:
            text.sliding_window = max_window
        if getattr(text, "rescale_every", 0):
            # RWKV would divide its weights in place, only to keep float16 from overflowing.
            text.rescale_every = 0
        with torch.nn.modules.module.register_module_parameter_registration_hook(_emptied), no_init_weights():
            model = self._kind.from_config(
                config,
                trust_remote_code=self._trust_remote_code,
                attn_implementation=attention,
                dtype=torch.float32,
            )
        for module in model.modules():
            if "A_log" in module._parameters and isinstance(getattr(module, "chunk_size", None), int):
                module.chunk_size = min(module.chunk_size, MAX_SCAN_CHUNK)
        return model.eval()

    def _auto_class(self) -> Any:
        """A wrapper's checkpoint has the wrapper's names, though its text model may have a class too."""
        config = self._config
        if self._trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
            return transformers.AutoModelForCausalLM
        if not config.is_encoder_decoder:
            causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
            is_named = causal is not None and causal.__name__ in (config.architectures or ())
            if not is_named and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                return transformers.AutoModelForImageTextToText
            if causal is not None:
                return transformers.AutoModelForCausalLM
        raise NotImplementedError("it is no decoder-only language model")


def _emptied(_: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> Any:
    return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
