"""How far a kernel's result may be from the reference's."""

import torch
from torch import Tensor

# Errors are relative to a row's length. The reference rounds too, and FP8 keeps only three bits.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 8e-3, torch.bfloat16: 4e-2}
FP8_TOLERANCE = 0.12


def worst_error(found: Tensor, expected: Tensor) -> float:
    """Both are `[rows, width]`. It is NaN if either has one."""
    found, expected = found.float(), expected.float()
    lengths = expected.norm(dim=1)
    return float(((found - expected).norm(dim=1) / lengths.clamp(min=lengths.mean() + 1e-30)).max())


def have_same_bits(one: Tensor, other: Tensor) -> bool:
    return not (one.contiguous().view(torch.uint8) != other.contiguous().view(torch.uint8)).any()
