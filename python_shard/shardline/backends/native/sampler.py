"""Calls the sampling kernel in `kernels/src/ops/sample.rs`, once `HostSampler` has adjusted the logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline.backends.host_sampler import Filters
from shardline.backends.native.library import Machine, Program


class SamplingKernel:
    """It keeps its program, since step after step samples from the same rows of the same buffer."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._logits: Tensor | None = None

    def __call__(self, logits: Tensor, filters: Sequence[Filters]) -> list[int]:
        if self._logits is None or not (self._logits is logits or self._logits.is_set_to(logits)):
            self._bind(logits)
        self._filters[:] = filters
        self._program.run(len(self._tokens), 0)
        return list(self._tokens.tolist())

    def _bind(self, logits: Tensor) -> None:
        tokens = torch.empty(len(logits), 1, dtype=torch.int32)
        filters = torch.empty(len(logits), len(Filters._fields), dtype=torch.float64)
        self._program = Program(self._machine)
        self._program.push("sample", [tokens, logits, filters])
        self._logits = logits
        self._tokens = tokens.numpy()[:, 0]
        self._filters = filters.numpy()
