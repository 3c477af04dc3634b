"""Gives a model handles to this rank's shard of each module that it asks for."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch

from shardline.problems import Problems
from shardline.weights.formats import Formats
from shardline.weights.formats.gptq import Gptq
from shardline.weights.formats.on_load import quantize_on_load
from shardline.weights.formats.quantization_config import QuantizationConfig
from shardline.weights.handles import (
    Constant,
    Dequantized,
    Matrix,
    QuantizedModule,
    QuantizedSlice,
    Slice,
    Vector,
    Weight,
)
from shardline.weights.narrow import narrowed
from shardline.weights.sharding import ShardPlan
from shardline.weights.sources.source import Source
from shardline.weights.tensor_index import FLOATS, TensorIndex


@dataclass(frozen=True, slots=True)
class OutputShard:
    """The `local` outputs of a stored module that has `size` outputs in all."""

    module: str
    size: int
    local: range
    # The width of its codes under `--quantize int4`.
    int4_bits: int = 4


# For their size, attention's values and the MLP's down projection cause the most error.
VALUE_BITS, DOWN_BITS = 6, 5


class Role(Enum):
    """Decides what `--quantize` makes of a dense module."""

    LINEAR = auto()
    # This is an embedding or a head.
    VOCABULARY = auto()
    POSITIONS = auto()
    # A router or a gate stays in float32, since a small error can change which experts run, or what a state
    # forgets.
    GATE = auto()


class Checkpoint:
    """One rank's view of a source. With `quantize`, dense modules are quantized as they load."""

    def __init__(
        self,
        source: Source,
        plan: ShardPlan,
        problems: Problems,
        quantization: QuantizationConfig,
        quantize: str = "",
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        self.plan = plan
        self.problems = problems
        self._quantize = quantize
        self.cache_dtype = cache_dtype
        self.tensor_index = TensorIndex(source, problems)
        self.formats = Formats(self.tensor_index, quantization)
        self.weights: list[Weight] = []
        self._dense_elements: Counter[torch.dtype] = Counter({torch.float32: 0})

    def has(self, name: str) -> bool:
        return name in self.tensor_index.tensors

    def prefix(self, usual: str) -> str:
        """A base model is saved without the prefix that its causal wrapper adds."""
        names = [*self.tensor_index.tensors, *self.tensor_index.source.promised]
        return usual if not names or any(name.startswith(usual) for name in names) else ""

    def matrix(
        self,
        shards: Sequence[OutputShard],
        size: int,
        local: range,
        transposed: bool = False,
        role: Role = Role.LINEAR,
    ) -> Matrix:
        """Gives the shards as one matrix. Each has `size` inputs, of which this rank takes `local`."""
        is_vocabulary = role is Role.VOCABULARY
        method = self._quantize if role is Role.LINEAR or is_vocabulary else ""
        slices: list[Slice | Dequantized | QuantizedSlice] = []
        for shard in shards:
            found = self.formats.open(shard.module, shard.size, size, transposed, role is Role.LINEAR)
            if isinstance(found, Gptq) and found.stored_bits < found.bits:
                found = narrowed(found, found.stored_bits, local, size)
            if isinstance(found, QuantizedModule):
                slices.append(QuantizedSlice(found, shard.local, local))
            elif found:
                self._dense_elements[found.dtype] += math.prod(found.shape)
                if method:
                    quantized = quantize_on_load(found, transposed, method, shard.int4_bits, is_vocabulary)
                    slices.append(QuantizedSlice(quantized, shard.local, local))
                else:
                    slices.append(Slice(found, shard.local, local, transposed))
        outputs = sum(len(shard.local) for shard in shards)
        self.weights.append(matrix := Matrix(tuple(slices), outputs, len(local), exact=role is Role.GATE))
        return matrix

    def head_matrices(
        self, module: str, shape: tuple[int, int], rows: Sequence[range], transposed: bool
    ) -> Matrix:
        """Gives a dense matrix for each head, from these rows of a module."""
        found = self.formats.open(module, *shape)
        columns = range(shape[1])
        ranges = [(columns, some) if transposed else (some, columns) for some in rows]
        slices = tuple(
            Dequantized(found, *both, transposed)
            if isinstance(found, QuantizedModule)
            else Slice(found, *both, transposed)
            for both in ranges
            if found
        )
        outputs, inputs = map(len, ranges[0])
        self.weights.append(matrix := Matrix(slices, len(rows) * outputs, inputs, heads=len(rows)))
        return matrix

    def vector(
        self,
        shards: Sequence[OutputShard],
        name: str,
        adjust: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> Vector:
        found = [(self.tensor_index.find(f"{shard.module}.{name}", (shard.size,)), shard) for shard in shards]
        slices = tuple(Slice(tensor, range(1), shard.local) for tensor, shard in found if tensor)
        self.weights.append(vector := Vector(slices, sum(len(shard.local) for shard in shards), adjust))
        return vector

    def whole(self, name: str, shape: tuple[int, ...]) -> Vector:
        """Gives a tensor of any shape, flattened."""
        tensor = self.tensor_index.find(name, shape)
        ranges = (range(math.prod(shape[:-1])), range(math.prod(shape[-1:])))
        self.weights.append(vector := Vector((Slice(tensor, *ranges),) if tensor else (), math.prod(shape)))
        return vector

    def constant(self, size: int, value: float) -> Vector:
        self.weights.append(vector := Constant((), size, value=value))
        return vector

    def repeated(self, name: str, size: int) -> Vector:
        """Gives a tensor of one number, repeated `size` times."""
        tensor = self.tensor_index.find(name, (1,))
        slices = (Slice(tensor, range(1), range(1)),) if tensor else ()
        self.weights.append(vector := Vector(slices, size, lambda number: number.repeat(size)))
        return vector

    def taps(self, shards: Sequence[OutputShard], count: int) -> Vector:
        """Gives the weights of a depthwise convolution, as `[taps, channels]`."""
        found = [
            (self.tensor_index.find(f"{shard.module}.weight", (shard.size, 1, count)), shard)
            for shard in shards
        ]
        slices = tuple(Slice(tensor, shard.local, range(count)) for tensor, shard in found if tensor)
        size = count * sum(len(shard.local) for shard in shards)
        self.weights.append(vector := Vector(slices, size, lambda taps: taps.view(-1, count).T.flatten()))
        return vector

    def dtype(self) -> torch.dtype:
        """Gives the type that most of the dense weights are stored in."""
        # A quantized GGUF file has its routers in float32, whatever the model was trained in.
        candidates = FLOATS[:2] if "gguf" in self.formats.used else FLOATS[:3]
        return max(candidates, key=lambda dtype: self._dense_elements[dtype])
