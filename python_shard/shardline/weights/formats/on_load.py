"""`--quantize int8` and `int4`: a dense module, quantized (round-to-nearest) as it is read.

Groups are counted from the module's first input and always read whole, so every shard count gets the
same weights.
"""

from dataclasses import dataclass

import numpy as np
import torch

from shardline.weights.handles import Slice
from shardline.weights.quantized import CodeTile, Coding, Quantized
from shardline.weights.sources.source import StoredTensor

GROUP_SIZES = {4: 64, 8: 128}
MIN_SCALE = 1e-20


@dataclass(eq=False)
class QuantizedOnLoad(Quantized):
    transposed: bool

    @staticmethod
    def of(tensor: StoredTensor, transposed: bool, bits: int) -> "QuantizedOnLoad":
        return QuantizedOnLoad(tensor, bits, GROUP_SIZES[bits], transposed)

    def coding(self) -> Coding:
        return Coding(self.bits, None)

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        size = self.group_size
        width = self.tensor.shape[0 if self.transposed else 1]
        whole = range(groups.start * size, min(groups.stop * size, width))
        weights = Slice(self.tensor, outputs, whole, self.transposed).read(torch.float32)
        if short := -len(whole) % size:
            weights = torch.nn.functional.pad(weights, (0, short))
        codes, scales, zeros, _ = quantize_groups(weights.view(len(outputs), -1, size), self.bits)
        local = codes.reshape(len(outputs), -1)[:, inputs.start - whole.start : inputs.stop - whole.start]
        return CodeTile(local, scales, zeros)


def quantize_groups(weights: torch.Tensor, bits: int) -> CodeTile:
    """Takes `[outputs, groups, group size]`.

    Each group's codes span its own range, which always holds zero.
    """
    max_code = (1 << bits) - 1
    low = weights.amin(2, keepdim=True).clamp_(max=0)
    high = weights.amax(2, keepdim=True).clamp_(min=0)
    scales = ((high - low) / max_code).clamp_(min=MIN_SCALE)
    zeros = (-low / scales).round_()
    codes = (weights / scales).round_().add_(zeros).clamp_(0, max_code)
    return CodeTile(
        codes.numpy().astype(np.uint8), scales[..., 0].numpy(), zeros[..., 0].numpy().astype(np.uint8)
    )
