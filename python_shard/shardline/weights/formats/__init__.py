"""Each module's format is chosen from its tensors. The quantization config settles only what they cannot."""

from collections import Counter

import torch

from shardline.weights.formats import awq, bitsandbytes, fp4, ggml, gptq, imagined, scaled
from shardline.weights.formats.module import Module
from shardline.weights.formats.quantization_config import QuantizationConfig
from shardline.weights.handles import QuantizedModule
from shardline.weights.sources.ggml_tensor import GgmlTensor
from shardline.weights.sources.source import StoredTensor
from shardline.weights.tensor_index import TensorIndex

# These tensors give away a layout that is not read, with or without a quantization config.
FOREIGN = {
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "B": "Marlin",
    "W_q": "HQQ",
    "codebooks": "AQLM",
    "bitmask": "a sparse bitmask",
}
SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale")


class Formats:
    def __init__(self, tensor_index: TensorIndex, quantization: QuantizationConfig) -> None:
        self._tensor_index = tensor_index
        self._quantization = quantization
        # This counts how many modules each format has, under its `quant_method`.
        self.used: Counter[str] = Counter()

    def is_stored(self, name: str) -> bool:
        return any(
            f"{name}.{role}" in self._tensor_index.tensors for role in ("weight", "qweight", "weight_packed")
        )

    def open(
        self, name: str, outputs: int, inputs: int, transposed: bool = False, usually_quantized: bool = True
    ) -> QuantizedModule | StoredTensor | None:
        """A dense module is its tensor. `None` means that a problem has been noted."""
        module = Module(self._tensor_index, self._quantization, name, outputs, inputs)
        method = self._quantization.method
        weight = module.peek("weight")
        if (
            self._tensor_index.source.imagined
            and usually_quantized
            and (planned := imagined.open_module(module))
        ):
            self.used[method] += 1
            return planned
        if self._tensor_index.source.imagined:
            return module.find("weight", (inputs, outputs) if transposed else (outputs, inputs))
        if isinstance(weight, GgmlTensor) and not transposed:
            self.used["gguf"] += 1
            return ggml.open_module(weight) if module.find("weight", (outputs, inputs)) else None
        packed = module.has("qweight") or module.has("qzeros") or module.has("weight_packed")
        if weight and weight.dtype.itemsize > 1 and not packed and not module.has("weight.absmax"):
            return module.find("weight", (inputs, outputs) if transposed else (outputs, inputs))
        if not module.has("qweight") and (role := next(filter(module.has, FOREIGN), None)):
            module.refuse_layout(role, FOREIGN[role])
            return None
        found: QuantizedModule | None
        if fp4.is_fp4(module):
            method, found = fp4.open_module(module)
        elif module.has("weight_packed") or (not weight and module.has("weight_shape")):
            method, found = "compressed-tensors", scaled.open_packed(module)
        elif packed or (not weight and usually_quantized and method in ("gptq", "awq", "auto-round")):
            is_awq = awq.is_awq(module)
            method, found = ("awq", awq.open_module(module)) if is_awq else ("gptq", gptq.open_module(module))
        elif not weight:
            role = "weight_packed" if self._quantization.packs_weights and usually_quantized else "weight"
            self._tensor_index.excuse(f"{name}.{other}" for other in SCALES)
            return module.find(role, None)
        elif module.has("weight.absmax") or weight.dtype == torch.uint8:
            method = "bitsandbytes"
            found = bitsandbytes.open_four_bits(module)
        else:
            method, found = scaled.open_bytes(module)
        self.used[method] += 1
        return found
