"""Gemma 4's towers. An image keeps its shape, and is scaled to just under a budget of tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline.graph.attributes import Scoring
from shardline.graph.cache import LayerCache
from shardline.graph.inputs import StepInput
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAs
from shardline.layers.norm import LayerNorm, RmsNorm, UnweightedRmsNorm
from shardline.models.config import ACTIVATIONS, MAX_LAYERS
from shardline.models.decoder import Residual, in_turn, unchanged
from shardline.models.vision.pictures import Picture
from shardline.models.vision.tower import (
    BICUBIC,
    COLUMN,
    ROW,
    Grid,
    Indexes,
    Layout,
    Tower,
    TowerSource,
    axial,
    frequencies_of,
)
from shardline.weights.checkpoint import OutputShard
from shardline.weights.handles import Slice, Vector
from shardline.weights.sharding import columns_of
from shardline.weights.sources.stored import read_matrix

LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True, eq=False)
class Bounds(Vector):
    """The least and the most of a clipped linear layer's inputs or outputs. They may be infinite."""

    def load(self) -> Tensor:
        return torch.cat([read_matrix(each.tensor).float().flatten() for each in self.slices])


class Budgeted(Tower):
    def __init__(self, source: TowerSource) -> None:
        source = replace(source, processor=source.processor.with_defaults(do_normalize=False))
        super().__init__(source, BICUBIC, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
        self.interleaves_colours = True
        self.token_id, self.placeholder = self.token("image", 258_880)
        (_, self._start), (_, self._end) = self.token("boi", 255_999), self.token("eoi", 258_882)
        self.marker = self.placeholder
        self.patch, self.merge = (
            self.vision.count("patch_size", 16),
            self.vision.count("pooling_kernel_size", 3),
        )
        self.max_tile_tokens = min(source.processor.count("max_soft_tokens", 280), source.limits.max_tokens)
        self.epsilon = self.vision.number("rms_norm_eps", 1e-6)

    def _grid(self, width: int, height: int) -> Grid:
        step, budget = self.patch * self.merge, self.max_tile_tokens
        factor = math.sqrt(budget * step**2 / (width * height))
        rows, columns = (math.floor(factor * side / step) for side in (height, width))
        if not rows:
            return Grid(1, min(width // height, budget))
        return Grid(rows, columns) if columns else Grid(min(height // width, budget), 1)

    def layout(self, width: int, height: int) -> Layout:
        grid = self._grid(width, height)
        return self.grid_layout(
            grid, f"{self._start}{self.placeholder * (grid.rows * grid.columns)}{self._end}"
        )

    def cut(self, picture: Picture) -> Iterator[Picture]:
        grid, step = self._grid(*picture.size), self.patch * self.merge
        yield self.resized(picture, grid.columns * step, grid.rows * step)

    def projection(self, width: int) -> Layer:
        names = ("embed_vision.embedding_projection", "multimodal_embedder.embedding_projection")
        module = self.checkpoint.first_of(*(self.root_of(f"{name}.weight") + name for name in names))
        norm = UnweightedRmsNorm(self.checkpoint, width, self.epsilon)
        return in_turn(norm, self.linear(module, self.source.text_width, width, has_bias=False))


class Gemma4(Budgeted):
    def __init__(self, source: TowerSource) -> None:
        super().__init__(source)
        vision, checkpoint = self.vision, self.checkpoint
        self.levels = 2 * (self.levels - 0.5)
        self._width = self.position_width = width = vision.count("hidden_size", 768)
        self._inner, self._dim = vision.count("intermediate_size", 3072), vision.count("head_dim", 64)
        self._counts = (vision.count("num_attention_heads", 12), vision.count("num_key_value_heads", 12))
        vision.require_divisor("num_key_value_heads", self._counts[1], "num_attention_heads", self._counts[0])
        depth = vision.count("num_hidden_layers", 16, MAX_LAYERS)
        self._activation = vision.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS)
        self._is_clipped = vision.flag("use_clipped_linears", False)
        places = vision.count("position_embedding_size", 10_240, minimum=self.max_tile_tokens * self.merge)
        frequencies = frequencies_of(self.theta(100.0), self._dim // 2)
        self.finish_settings()

        root = self.root_of("patch_embedder.input_proj.weight")
        self._positions = self.on_host(f"{root}patch_embedder.position_embedding_table", (2, places, width))
        self._embedding = self.patch_embedding(f"{root}patch_embedder.input_proj", width, has_bias=False)
        # Each half of a head turns by one axis.
        self._rotaries = [axial({axis: frequencies}) for axis in (COLUMN, ROW)]
        self._heads = checkpoint.plan.heads(*self._counts)
        self._cache = LayerCache(len(self._heads.key_values), self._dim, self._dim)
        self._layers = in_turn(*(self._layer(f"{root}encoder.layers.{index}") for index in range(depth)))
        self._standardize = self._standardizing(root) if vision.flag("standardize", False) else unchanged
        self._projection = self.projection(width)

    def embed_positions(self, rows: Indexes, columns: Indexes, grid: Grid) -> Tensor:
        by_column, by_row = self._positions.values
        embedded: Tensor = by_column[torch.from_numpy(columns)] + by_row[torch.from_numpy(rows)]
        return embedded

    def encode(self, ops: Ops, patches: Value, positions: Value | None) -> Value:
        assert positions
        return self._layers(ops, ops.add(positions, self._embedding(ops, patches)))

    def logits(self, ops: Ops, hidden: Value) -> Value:
        return self._projection(ops, self._standardize(ops, self.averaged(ops, hidden, self._width**0.5)))

    def _standardizing(self, root: str) -> Layer:
        """A layer norm with weights of zero gives its bias, which is how a vector becomes a row."""
        checkpoint, width = self.checkpoint, self._width
        negated = checkpoint.derived(f"{root}std_bias", (width,), width, torch.neg)
        factors, zeros = checkpoint.whole(f"{root}std_scale", (width,)), checkpoint.constant(width, 0.0)
        return lambda ops, x: ops.scale(ops.add(x, ops.layer_norm(x, zeros, negated, 1.0)), 1.0, factors)

    def _layer(self, at: str) -> Layer:
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        norms = [
            RmsNorm(self.checkpoint, f"{at}.{name}_layernorm", self._width, self.epsilon) for name in names
        ]
        after_attention = in_turn(self._clamp(f"{at}.self_attn.o_proj", "output"), norms[1])
        after_mlp = in_turn(self._clamp(f"{at}.mlp.down_proj", "output"), norms[3])
        return in_turn(
            Residual(norms[0], self._attention(f"{at}.self_attn"), after_attention),
            Residual(norms[2], self._mlp(f"{at}.mlp"), after_mlp),
        )

    def _attention(self, at: str) -> Layer:
        heads, dim, (all_heads, all_kv_heads) = self._heads, self._dim, self._counts
        shares = [(all_heads, heads.queries), *2 * [(all_kv_heads, heads.key_values)]]
        norms: list[Layer] = [
            RmsNorm(self.checkpoint, f"{at}.{role}_norm", dim, self.epsilon) for role in "qk"
        ]
        norms = [in_turn(norm, self._rotate) for norm in norms] + [
            UnweightedRmsNorm(self.checkpoint, dim, self.epsilon)
        ]
        projections = [
            in_turn(self._column_parallel(f"{at}.{role}_proj", count * dim, columns_of(local, dim)), norm)
            for role, (count, local), norm in zip("qkv", shares, norms, strict=True)
        ]
        output = self._row_parallel(f"{at}.o_proj", all_heads * dim, columns_of(heads.queries, dim))

        def attention(ops: Ops, x: Value) -> Value:
            q, k, v = (projection(ops, x) for projection in projections)
            return output(ops, ops.attend(q, k, v, self._cache, heads, Scoring(1.0, ahead=StepInput.AHEAD)))

        return attention

    def _rotate(self, ops: Ops, x: Value) -> Value:
        for half, rotary in enumerate(self._rotaries):
            x = ops.rotate(x, rotary, self._dim, first=half * self._dim // 2)
        return x

    def _mlp(self, at: str) -> Layer:
        local = self.checkpoint.plan.share(self._inner, "MLP columns")
        gate, up = (self._column_parallel(f"{at}.{role}_proj", self._inner, local) for role in ("gate", "up"))
        down = self._row_parallel(f"{at}.down_proj", self._inner, local)
        return lambda ops, x: down(ops, ops.activate(gate(ops, x), self._activation, up(ops, x)))

    def _column_parallel(self, module: str, outputs: int, local: range) -> Layer:
        shard = OutputShard(f"{module}.linear", outputs, local)
        linear = ColumnParallelLinear(self.checkpoint, [shard], self._width, StoredAs())
        return in_turn(self._clamp(module, "input"), linear, self._clamp(module, "output"))

    def _row_parallel(self, module: str, inputs: int, local: range) -> Layer:
        """Its outputs can be clipped only once they have been summed over the ranks."""
        linear = RowParallelLinear(
            self.checkpoint, f"{module}.linear", inputs, local, self._width, StoredAs()
        )
        return in_turn(self._clamp(module, "input"), linear)

    def _clamp(self, module: str, side: str) -> Layer:
        if not self._is_clipped:
            return unchanged
        found = (self.checkpoint.tensor_index.find(f"{module}.{side}_{end}", ()) for end in ("min", "max"))
        bounds = Bounds(tuple(Slice(tensor, range(1), range(1)) for tensor in found if tensor), 2)
        self.checkpoint.weights.append(bounds)
        return lambda ops, x: ops.clamp(x, bounds)


class Gemma4Unified(Budgeted):
    """It has no encoder. Each token's pixels are projected, and the text model does the rest."""

    def __init__(self, source: TowerSource) -> None:
        super().__init__(source)
        self.patch, self.merge = self.patch * self.merge, 1
        self.position_width = width = self.vision.count("mm_embed_dim", 3840)
        places = self.vision.count("mm_posemb_size", 1120, minimum=self.max_tile_tokens)
        self.finish_settings()
        root = self.root_of("patch_dense.weight")

        def norm(name: str, size: int) -> LayerNorm:
            return LayerNorm(self.checkpoint, root + name, size, LAYER_NORM_EPSILON)

        dense = self.patch_embedding(f"{root}patch_dense", width, has_bias=True)
        self._embedding = in_turn(norm("patch_ln1", self.patch_values), dense, norm("patch_ln2", width))
        self._positions = self.on_host(f"{root}pos_embedding", (places, 2, width))
        self._projection = in_turn(norm("pos_norm", width), self.projection(width))

    def embed_positions(self, rows: Indexes, columns: Indexes, grid: Grid) -> Tensor:
        table = self._positions.values
        return table[torch.from_numpy(columns), 0] + table[torch.from_numpy(rows), 1]

    def encode(self, ops: Ops, patches: Value, positions: Value | None) -> Value:
        assert positions
        return ops.add(positions, self._embedding(ops, patches))

    def logits(self, ops: Ops, hidden: Value) -> Value:
        return self._projection(ops, ops.select_rows(hidden))
