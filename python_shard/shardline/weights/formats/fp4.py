"""4-bit floats, two to a byte with the earlier one in the low bits, and a one-byte scale for each group.

MXFP4's scale is a power of two. NVFP4's is FP8, beside a float32 one for the whole module, which
compressed-tensors divides by and ModelOpt multiplies by.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from shardline.arithmetic import ceil_div
from shardline.weights.formats.module import Module, read_floats, unpack
from shardline.weights.handles import not_finite
from shardline.weights.quantized import (
    FP4_GROUPS,
    Bytes,
    CodeTile,
    CodeType,
    Coding,
    Floats,
    Packing,
    Quantized,
    StoredCodes,
)
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import FileTensor, Retyped, read_matrix

POWERS = (torch.uint8, torch.float8_e8m0fnu)
# These are a power's bias, and the largest power of two in FP8.
BIAS, TOP_POWER = 127, 8


@dataclass(eq=False)
class Fp4(Quantized):
    scales: StoredTensor
    overall: StoredTensor | None
    divides: bool

    def coding(self) -> Coding:
        return Coding(4, 0, CodeType.NVFP4 if self.overall else CodeType.MXFP4)

    def stored_codes(self) -> StoredCodes:
        return StoredCodes(self.tensor, Packing.ALONG_ROWS)

    def groups_in_a_run(self) -> int:
        return 4

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        pairs = read_matrix(self.tensor, outputs, range(inputs.start // 2, ceil_div(inputs.stop, 2))).numpy()
        codes = unpack(pairs, 4)[:, inputs.start % 2 :][:, : len(inputs)]
        scales, factors = self._nvfp4_scales(outputs) if self.overall else self._mxfp4_scales(outputs)
        return CodeTile(codes, scales[:, groups.start : groups.stop], None, factors)

    def _nvfp4_scales(self, outputs: range) -> tuple[Floats, Floats]:
        assert self.overall
        overall = read_floats(self.overall, range(1), range(1))[0]
        if not overall[0] > 0:
            raise not_finite(self.overall)
        factors = (np.reciprocal(overall) if self.divides else overall).repeat(len(outputs))
        return read_floats(self.scales, outputs, range(self.scales.shape[1])) * factors[:, None], factors

    def _mxfp4_scales(self, outputs: range) -> tuple[Floats, Floats]:
        return power_scales(read_matrix(self.scales, outputs).view(torch.uint8).numpy(), self.scales)


def power_scales(stored: Bytes, tensor: StoredTensor) -> tuple[Floats, Floats]:
    """Gives MXFP4's scales, `[outputs, groups]`, and each output's factor.

    FP8 holds them exactly down to 2^-17 of the output's largest, and the rest as zero.
    """
    powers = stored.astype(np.int32) - BIAS
    if powers.max() > BIAS:
        raise not_finite(tensor)
    factors = np.ldexp(np.float32(1), np.maximum(powers.max(1) - TOP_POWER, 1 - BIAS))
    return np.ldexp(np.float32(1), powers), factors


def is_fp4(module: Module) -> bool:
    codes = module.peek("weight_packed") or module.peek("weight")
    if _is_deepseeks(module):
        return True
    if not codes or codes.dtype != torch.uint8:
        return False
    signs = ("weight_packed", "weight_scale", "weight_scale_2")
    return any(map(module.has, signs)) or module.quantization.method == "modelopt"


def _is_deepseeks(module: Module) -> bool:
    """DeepSeek-V4 keeps its experts as MXFP4 in signed bytes, among modules of FP8."""
    codes = module.peek("weight")
    return bool(codes and codes.dtype == torch.int8 and module.sides("weight")[1] * 2 == module.inputs)


def _open_deepseeks(module: Module) -> Fp4 | None:
    size = FP4_GROUPS[CodeType.MXFP4]
    codes = module.find("weight", (module.outputs, module.inputs // 2), [torch.int8])
    role = "weight_scale_inv" if module.has("weight_scale_inv") else "scale"
    scales = module.find(role, (module.outputs, ceil_div(module.inputs, size)), POWERS)
    if not (codes and scales):
        return None
    if isinstance(codes, FileTensor):
        # A GPU reads such a tensor straight into its pinned buffers.
        return Fp4(replace(codes, dtype=torch.uint8), 4, size, scales, None, False)
    return Fp4(Retyped(codes.name, codes.shape, codes, torch.uint8), 4, size, scales, None, False)


def open_module(module: Module) -> tuple[str, Fp4 | None]:
    """Gives the `quant_method` that the tensors' names belong to, and the module."""
    if _is_deepseeks(module):
        return "fp8", _open_deepseeks(module)
    packed = module.has("weight_packed")
    stored = module.peek("weight_scale")
    role, overall_role = ("weight_packed", "weight_global_scale") if packed else ("weight", "weight_scale_2")
    is_mxfp4 = stored.dtype in POWERS if stored else not module.has(overall_role)
    size = FP4_GROUPS[CodeType.MXFP4 if is_mxfp4 else CodeType.NVFP4]
    codes = module.find(role, (module.outputs, ceil_div(module.inputs, 2)), [torch.uint8])
    grid = (module.outputs, ceil_div(module.inputs, size))
    scales = module.find("weight_scale", grid, POWERS if is_mxfp4 else [torch.float8_e4m3fn])
    overall = None
    if not is_mxfp4:
        is_scalar = not module.tensor_index.shape(f"{module.name}.{overall_role}")
        overall = module.find(overall_role, () if is_scalar else (1,))
    if module.quantization.method == "mxfp4":
        method = "mxfp4"
    else:
        method = "compressed-tensors" if packed else "modelopt"
    if not (codes and scales and (is_mxfp4 or overall)):
        return method, None
    return method, Fp4(codes, 4, size, scales, overall, divides=packed)
