"""Matrix products for calibration. On a CPU our kernels do them two to four times as fast as torch's."""

import torch
from torch import Tensor

from shardline.backends.native.self_test import start_machine
from shardline.backends.native.store import packed_shape


class Matmuls:
    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self._machine = start_machine(threads, torch.bfloat16) if device.type == "cpu" else None

    def prepare(self, weights: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """For `apply`. Where precision allows it, bfloat16 is smaller and on some CPUs faster."""
        weights = weights.to(dtype).contiguous()
        if not self._machine:
            return weights
        packed = torch.zeros(packed_shape(*weights.shape), dtype=dtype)
        self._machine.run_once("pack", [packed, weights], [0, 0], rows=len(weights))
        return packed

    def apply(self, x: Tensor, prepared: Tensor, out: Tensor) -> Tensor:
        if self._machine:
            self._machine.run_once("linear", [prepared, out, x], rows=len(x))
            return out
        return out.copy_(x @ prepared.float().T)

    def multiply(self, x: Tensor, weights: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """`x @ weights.T`"""
        return self.apply(x, self.prepare(weights, dtype), x.new_empty(len(x), len(weights)))
