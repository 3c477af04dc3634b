"""Quantizes each matrix of a file with each tool, and saves its tensors beside what the tool reads back."""

import sys

import torch
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import dequantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file


def compressed(preset, compressor, weight):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    groups = weight.view(len(weight), -1, scheme.weights.group_size)
    overall = generate_gparam(weight.min(), weight.max()) if preset == "NVFP4A16" else None
    scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, overall)
    given = {"weight": weight, "weight_scale": scales}
    stored = compressor.compress(
        given | ({} if overall is None else {"weight_global_scale": overall}), scheme
    )
    # `decompress` ends in bfloat16, so its steps are repeated in float32.
    rounded = compressor.decompress(stored, scheme)
    codes = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape).float()
    meant = dequantize(codes, rounded["weight_scale"].float(), args=scheme.weights, global_scale=overall)
    torch.testing.assert_close(meant.bfloat16(), rounded["weight"])
    return stored, meant.detach()


def modelopt_nvfp4(weight):
    codes, scales, overall = NVFP4QTensor.quantize(weight, 16)
    stored = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    return stored, codes.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})


def modelopt_fp8(weight):
    codes, scale = FP8QTensor.quantize(weight)
    return {"weight": codes._quantized_data, "weight_scale": scale}, codes.dequantize(scale=scale)


TOOLS = {
    "compressed-nvfp4": lambda weight: compressed("NVFP4A16", NVFP4PackedCompressor, weight),
    "compressed-mxfp4": lambda weight: compressed("MXFP4A16", MXFP4PackedCompressor, weight),
    "modelopt-nvfp4": modelopt_nvfp4,
    "modelopt-fp8": modelopt_fp8,
}
source, target = sys.argv[1:]
weights = [weight for name, weight in load_file(source).items() if name.endswith("proj.weight")]
torch.save({name: [tool(weight) for weight in weights] for name, tool in TOOLS.items()}, target)
