"""An integer KV cache in plain torch. It rounds as `kernels/src/ops/attention/integer` does.

One head of one token is the key's codes and its scale, then the value's codes and its scale.
"""

import torch
from torch import Tensor
from torch.nn import functional

from shardline.graph.cache import CODE_GROUP, LayerCache, quantized_bytes

# Bounds the temporaries of dequantizing a long sequence.
TOKENS_AT_ONCE = 256


def quantize(spec: LayerCache, keys: Tensor, values: Tensor) -> Tensor:
    """Takes `[tokens, heads, dim]` twice, and gives bytes, `[tokens, heads, stored width]`."""
    assert spec.code_bits
    return torch.cat([_quantize(keys, spec.code_bits.keys), _quantize(values, spec.code_bits.values)], dim=2)


def dequantize(spec: LayerCache, stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Gives `[tokens, heads, key_dim + value_dim]`."""
    assert spec.code_bits
    key_bits, value_bits = spec.code_bits
    key_bytes = quantized_bytes(spec.key_dim, key_bits)
    whole = stored.new_empty((len(stored), spec.heads, spec.width), dtype=dtype)
    for some, out in zip(stored.split(TOKENS_AT_ONCE), whole.split(TOKENS_AT_ONCE), strict=True):
        out[..., : spec.key_dim] = _dequantize(some[..., :key_bytes], spec.key_dim, key_bits)
        out[..., spec.key_dim :] = _dequantize(some[..., key_bytes:], spec.value_dim, value_bits)
    return whole


def _quantize(x: Tensor, bits: int) -> Tensor:
    rotated = _hadamard(x.float())
    center = (2**bits - 1) / 2
    scale = (rotated.abs().amax(2, keepdim=True) / center).bfloat16()
    divisor = scale.float().clamp_min(torch.finfo(torch.float32).tiny)
    codes = (rotated / divisor + center).clamp(0, 2 * center).round().long()
    codes = functional.pad(codes, (0, -x.shape[2] % CODE_GROUP))
    return torch.cat([_regroup(codes, bits, 8).to(torch.uint8), scale.view(torch.uint8)], dim=2)


def _dequantize(stored: Tensor, dim: int, bits: int) -> Tensor:
    codes = _regroup(stored[..., :-2].long(), 8, bits)[..., :dim]
    scale = stored[..., -2:].contiguous().view(torch.bfloat16).float()
    return _hadamard((codes - (2**bits - 1) / 2) * scale) / _hadamard_size(dim)


def _regroup(fields: Tensor, bits: int, new_bits: int) -> Tensor:
    """Reads the last dimension as one stream of bits, and cuts that into fields of another width."""
    if bits == new_bits:
        return fields
    # This many bits hold whole fields of both widths.
    run = 24 if 6 in (bits, new_bits) else 8
    shifts, new_shifts = (torch.arange(0, run, each, device=fields.device) for each in (bits, new_bits))
    runs = (fields.unflatten(2, (-1, len(shifts))) << shifts).sum(3, keepdim=True)
    new_fields: Tensor = runs >> new_shifts & ((1 << new_bits) - 1)
    return new_fields.flatten(2)


def _hadamard_size(dim: int) -> int:
    """The transform works on runs of this many dimensions: the largest power of two that divides `dim`."""
    return dim & -dim


def _hadamard(x: Tensor) -> Tensor:
    """Applied twice, the Walsh-Hadamard transform multiplies by its size."""
    half = 1
    while half < _hadamard_size(x.shape[2]):
        low, high = x.unflatten(2, (-1, 2, half)).unbind(3)
        x = torch.stack([low + high, low - high], dim=3).flatten(2)
        half *= 2
    return x
