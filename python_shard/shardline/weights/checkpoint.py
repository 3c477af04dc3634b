"""Gives a model handles to this rank's shard of each module that it asks for."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch

from shardline.problems import Problems
from shardline.weights.formats import Formats
from shardline.weights.formats.gptq import Gptq
from shardline.weights.formats.on_load import OWN_METHODS, quantize_on_load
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
    # This is one diagonal block of a grouped linear module.
    GROUPED = auto()
    # This is an embedding or a head.
    VOCABULARY = auto()
    POSITIONS = auto()
    # A router or a gate stays in float32, since a small error can change which experts run, or what a state
    # forgets.
    GATE = auto()


@dataclass(frozen=True, slots=True)
class Origin:
    """The modules that a matrix is cut from. Each has `inputs` in all, of which the matrix has `local`."""

    shards: Sequence[OutputShard]
    inputs: int
    local: range
    role: Role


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
        self.quantization = quantization
        self.formats = Formats(self.tensor_index, quantization)
        self.weights: list[Weight] = []
        self.origins: dict[Matrix, Origin] = {}
        # Whether transformers has the experts' gates and ups by turns, as for gpt-oss.
        self.interleaves_experts = False
        # An embedding model may be saved without its head.
        self.needs_head = True
        self._dense_elements: Counter[torch.dtype] = Counter({torch.float32: 0})

    def has(self, name: str) -> bool:
        return name in self.tensor_index.tensors

    def first_of(self, *names: str) -> str:
        """Gives the name under which a tensor or a module is stored, where writers differ. Else the first."""
        return next((name for name in names if self.has(name) or self.formats.is_stored(name)), names[0])

    def excuse_under(self, *prefixes: str) -> None:
        self.tensor_index.excuse(name for name in self.tensor_index.tensors if name.startswith(prefixes))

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
        is_vocabulary, is_linear = role is Role.VOCABULARY, role in (Role.LINEAR, Role.GROUPED)
        method = self._quantize if is_linear or (is_vocabulary and self._quantize in OWN_METHODS) else ""
        slices: list[Slice | Dequantized | QuantizedSlice] = []
        for shard in shards:
            found = self.formats.open(shard.module, shard.size, size, transposed, is_linear)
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
        matrix = Matrix(
            tuple(slices), outputs, len(local), role is Role.GATE, is_grouped=role is Role.GROUPED
        )
        self.weights.append(matrix)
        self.origins[matrix] = Origin(shards, size, local, role)
        return matrix

    def exact_matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        """Gives a small tensor that is no module's `weight`, whole and in float32."""
        tensor = self.tensor_index.find(name, (outputs, inputs))
        slices = (Slice(tensor, range(outputs), range(inputs)),) if tensor else ()
        self.weights.append(matrix := Matrix(slices, outputs, inputs, exact=True))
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
        return self.derived(name, shape, math.prod(shape), None)

    def derived(
        self,
        name: str,
        shape: tuple[int, ...],
        size: int,
        adjust: Callable[[torch.Tensor], torch.Tensor] | None,
        dtypes: Collection[torch.dtype] = FLOATS,
    ) -> Vector:
        """Gives the `size` numbers that `adjust` makes of a flattened tensor."""
        tensor = self.tensor_index.find(name, shape, dtypes)
        ranges = (range(math.prod(shape[:-1])), range(math.prod(shape[-1:])))
        self.weights.append(vector := Vector((Slice(tensor, *ranges),) if tensor else (), size, adjust))
        return vector

    def constant(
        self, size: int, value: float, adjust: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> Vector:
        self.weights.append(vector := Constant((), size, adjust, value))
        return vector

    def repeated(self, name: str, size: int) -> Vector:
        """Gives a tensor of one number, repeated `size` times."""
        return self.derived(name, (1,), size, lambda number: number.repeat(size))

    def taps(self, shards: Sequence[OutputShard], count: int, dilation: int = 1) -> Vector:
        """Gives the weights of a depthwise convolution, as `[taps, channels]`.

        A dilation puts zeros between.
        """
        found = [
            (self.tensor_index.find(f"{shard.module}.weight", (shard.size, 1, count)), shard)
            for shard in shards
        ]
        slices = tuple(Slice(tensor, shard.local, range(count)) for tensor, shard in found if tensor)
        spread, channels = (count - 1) * dilation + 1, sum(len(shard.local) for shard in shards)

        def by_tap(stored: torch.Tensor) -> torch.Tensor:
            taps = torch.zeros(spread, channels)
            taps[::dilation] = stored.view(-1, count).T
            return taps.flatten()

        self.weights.append(vector := Vector(slices, spread * channels, by_tap))
        return vector

    def dtype(self) -> torch.dtype:
        """Gives the type that most of the dense weights are stored in."""
        # A quantized GGUF file has its routers in float32, whatever the model was trained in.
        candidates = FLOATS[:2] if "gguf" in self.formats.used else FLOATS[:3]
        return max(candidates, key=lambda dtype: self._dense_elements[dtype])
