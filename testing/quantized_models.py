"""Quantized checkpoints in any shape. Each writer draws random codes, and says what they stand for."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tiny_models import edit_json, edit_tensors

SHARED = Path(__file__).parents[2] / "shared"
# The project has a few checkpoints that the real tools wrote. More may lie beside it.
CHECKPOINTS = {
    path.name: path for folder in (SHARED, Path(__file__).parent) for path in folder.glob("checkpoints/*/")
}
THIRD_PARTY = sorted(CHECKPOINTS)
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="reads `../shared`, which is absent")
# These make whole tiles of a tiny DeepSeek-V4.
V4_SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "q_lora_rank": 32, "o_lora_rank": 16}
V4_FP8 = re.compile(r"\.(wq_[ab]|wo_[ab]|attn\.wkv|shared_experts\.w\d|[eh]_proj)\.weight$")
# These turn transformers' names into DeepSeek's.
V4_NAMES = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}


def third_party(name):
    """Its folder, and the prompt, logits and greedy tokens that its writer expects."""
    folder = CHECKPOINTS[name]
    expected = load_file(folder / "expected.safetensors")
    return folder, expected["input_ids"].tolist(), expected["logits"], expected["greedy"].tolist()


def stream(values, bits):
    """Each row as a little-endian bit stream in int32 words."""
    size = -(-values.shape[1] * bits // 32) * 4
    numbers = (sum(value << bits * at for at, value in enumerate(row)) for row in values.tolist())
    content = bytearray(b"".join(number.to_bytes(size, "little") for number in numbers))
    return torch.frombuffer(content, dtype=torch.int32).view(len(values), -1)


def drawn(shape, bits, size, dtype=torch.float16, scattered=False, symmetric=False):
    outputs, inputs = shape
    group = (torch.randperm(inputs) if scattered else torch.arange(inputs)) // size
    grid, middle = (outputs, -(-inputs // size)), 1 << bits - 1
    codes, scales = torch.randint(1 << bits, shape), ((torch.rand(grid) + 0.5) / (4 * middle)).to(dtype)
    zeros = (
        torch.full(grid, middle) if symmetric else torch.randint(middle // 2, middle + middle // 2 + 1, grid)
    )
    return codes, scales, zeros, group, (codes - zeros[:, group]) * scales.float()[:, group]


def gptq(bits, size, stored_less=1, indexed=True, **options):
    def write(weight):
        codes, scales, zeros, group, meant = drawn(weight.shape, bits, size, **options)
        stored = {
            "qweight": stream(codes, bits).T,
            "qzeros": stream(zeros.T - stored_less, bits),
            "scales": scales.T,
        }
        return stored | ({"g_idx": group.int()} if indexed else {}), meant

    return write


def awq(size):
    def interleaved(values):
        return stream(values.T.reshape(values.shape[1], -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def write(weight):
        codes, scales, zeros, _, meant = drawn(weight.shape, 4, size)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, meant

    return write


def packed(bits, size, **options):
    def write(weight):
        codes, scales, zeros, group, meant = drawn(weight.shape, bits, size, torch.float32, **options)
        stored = {"weight_packed": stream(codes, bits), "weight_scale": scales}
        stored |= {"weight_shape": torch.tensor(weight.shape)}
        if not options.get("symmetric"):
            stored["weight_zero_point"] = stream(zeros.T, bits).T
        return stored | ({"weight_g_idx": group.int()} if options.get("scattered") else {}), meant

    return write


def fp8(name, tile=None):
    """Without a tile, there is one scale."""

    def write(weight):
        height, width = tile or weight.shape
        codes = (torch.randn(weight.shape) * 8 ** torch.randint(-2, 3, weight.shape).float()).to(
            torch.float8_e4m3fn
        )
        scales = (torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width)) + 0.5) / 150
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[
            : len(weight), : weight.shape[1]
        ]
        stored = {"weight": codes, name: scales if tile else scales[0, 0], "input_scale": torch.ones(1)}
        return stored, codes.float() * spread

    return write


def fp4(kind):
    """`kind` is mxfp4, nvfp4 (both as compressed-tensors has them) or modelopt."""

    def write(weight):
        size = 32 if kind == "mxfp4" else 16
        codes, grid = torch.randint(16, weight.shape), (len(weight), -(-weight.shape[1] // size))
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
        pairs = stream(codes, 4).view(torch.uint8)[:, : -(-weight.shape[1] // 2)]
        overall = (torch.rand(1) + 0.5) / 3000
        if kind == "mxfp4":
            stored = {
                "weight_packed": pairs,
                "weight_scale": torch.randint(119, 124, grid, dtype=torch.uint8),
            }
            scales = 2 ** (stored["weight_scale"] - 127.0)
        else:
            stored = {"weight_scale": (448 * torch.rand(grid) ** 4).to(torch.float8_e4m3fn)}
            scales = stored["weight_scale"].float() * overall
        if kind == "nvfp4":
            stored |= {
                "weight_packed": pairs,
                "weight_global_scale": 1 / overall,
                "input_global_scale": overall,
            }
        elif kind == "modelopt":
            stored |= {"weight": pairs, "weight_scale_2": overall[0], "input_scale": overall[0]}
        return stored, values * scales.repeat_interleave(size, 1)[:, : weight.shape[1]]

    return write


def gpt_oss_mxfp4(dense, folder):
    """Writes a copy with experts as gpt-oss's own files have them. transformers makes `dense` its equal."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    shutil.copytree(dense, folder)
    meant = {}

    def replace(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            grid = (experts, outputs, inputs // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(119, 124, grid, dtype=torch.uint8)
            meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).data

    edit_tensors(folder / "model.safetensors", replace)
    edit_tensors(dense / "model.safetensors", lambda all: all.update(meant))
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def bitsandbytes(kind, **options):
    """Written and read back by the library itself."""
    from bitsandbytes import functional

    def write(weight):
        if kind == "int8":
            codes, scales, _ = functional.int8_vectorwise_quant(weight.half())
            stored = {"weight": codes, "SCB": scales, "weight_format": torch.tensor(0, dtype=torch.uint8)}
            return stored, functional.int8_vectorwise_dequant(codes, scales)
        codes, state = functional.quantize_4bit(weight, quant_type=kind, **options)
        stored = {f"weight.{name}": tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
        return stored | {"weight": codes}, functional.dequantize_4bit(codes, state)

    return write


def quantize(dense, folder, *writers, quantization=None, side_file=None):
    """Writes a copy whose blocks' modules take turns among the writers, and makes `dense` its equal."""
    torch.manual_seed(0)
    shutil.copytree(dense, folder)
    meant = {}

    def replace(tensors):
        modules = [
            name.removesuffix(".weight")
            for name, tensor in tensors.items()
            if tensor.dim() == 2
            and (".layers." in name or ".h." in name)
            and not name.endswith((".gate.weight", "router.proj.weight"))
        ]
        for index, module in enumerate(modules):
            if writer := writers[index % len(writers)]:
                stored, meant[f"{module}.weight"] = writer(tensors.pop(f"{module}.weight"))
                tensors |= {
                    f"{module}.{role}": tensor.contiguous().clone() for role, tensor in stored.items()
                }

    edit_tensors(folder / "model.safetensors", replace)
    edit_tensors(
        dense / "model.safetensors",
        lambda all: all.update({name: meant[name].contiguous() for name in meant}),
    )
    if side_file:
        (folder / side_file).write_text(json.dumps(quantization))
    elif quantization:
        edit_json(folder / "config.json", quantization_config=quantization)
    return folder


def dequantized(codes, scales):
    """This is transformers' dequantizer for tiles of FP8 and of FP4."""
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32).float()


def as_deepseek_v4(dense, folder):
    """Writes DeepSeek's names, with FP4 experts among modules of FP8. `dense` gets what they stand for."""
    shutil.copytree(dense, folder)
    meant = {}

    def replace(tensors):
        for name in sorted(tensors):
            weight, own = tensors.pop(name), name
            for old, new in V4_NAMES.items():
                own = own.replace(old, new)
            if ".experts." in name:
                codes = torch.randint(-128, 128, (len(weight), weight.shape[1] // 2), dtype=torch.int8)
                scales = torch.randint(121, 124, (len(weight), weight.shape[1] // 32), dtype=torch.uint8)
            elif V4_FP8.search(name):
                codes = (8 * torch.randn(weight.shape)).to(torch.float8_e4m3fn)
                scales = torch.randint(120, 123, [size // 16 for size in weight.shape], dtype=torch.uint8)
            else:
                tensors[own] = weight
                continue
            tensors[own], meant[name] = codes, dequantized(codes, scales)
            tensors[own.replace(".weight", ".scale")] = scales.view(torch.float8_e8m0fnu)

    edit_tensors(folder / "model.safetensors", replace)
    assert meant
    edit_tensors(dense / "model.safetensors", lambda tensors: tensors.update(meant))
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [16, 16]}
    edit_json(folder / "config.json", quantization_config=quantization, expert_dtype="fp4")
    return folder
