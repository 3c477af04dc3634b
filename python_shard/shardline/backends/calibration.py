"""What the quantizer computes with: fast matmuls on weights that it holds, and plain torch for other ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.native.self_test import start_machine
from shardline.backends.native.store import packed_shape
from shardline.backends.reference.attention import MAX_ATTENTION_SCORES
from shardline.backends.reference.backend import BLOCK_SIZE
from shardline.backends.reference.kernels import ReferenceKernels
from shardline.backends.reference.store import TorchStore
from shardline.distributed.collectives import Alone
from shardline.graph.cache import RECURRENT
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity, StepInput, StepInputs
from shardline.graph.nodes import Attend, AttendSparse, SelectEntries
from shardline.weights.handles import Weight

Float32Kernels = ReferenceKernels


def float32_kernels(
    graph: Graph, weights: Sequence[Weight], device: torch.device, samples: int, length: int
) -> Float32Kernels:
    """Gives kernels for a step of so many whole samples, each from position 0. Only these weights load."""
    store = TorchStore(device, torch.float32)
    store.load(weights, lambda count: None)
    inputs = StepInputs(Capacity(samples * length, samples, length), graph.groups, BLOCK_SIZE)
    inputs.named[StepInput.POSITIONS][:, 0] = torch.arange(length).repeat(samples)
    inputs.spans[:] = torch.tensor([[slot, 0, length] for slot in range(samples)])
    blocks = {
        group: samples * (1 if group == RECURRENT else ceil_div(length, BLOCK_SIZE)) for group in graph.groups
    }
    for group, table in inputs.block_tables.items():
        table[:] = torch.arange(blocks[group]).view(samples, -1)
    kernels = ReferenceKernels(store, Alone(), graph, inputs, blocks)
    kernels.begin_step(samples * length, 0)
    return kernels


def attention_floats(node: Attend, rows: int, length: int) -> int:
    """The most that those kernels hold for attention: its scores twice, and copies of keys and values."""
    heads = len(node.heads.queries)
    return 2 * min(MAX_ATTENTION_SCORES, heads * length * length) + 3 * rows * heads * node.cache.width


def sparse_attention_floats(node: AttendSparse | SelectEntries, rows: int) -> int:
    """It holds its scores three times, and copies of the queries, keys and values for each head."""
    return 3 * MAX_ATTENTION_SCORES + 4 * rows * node.q.width


class Matmuls:
    """On a CPU, the native kernels multiply two to four times as fast as torch does."""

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
