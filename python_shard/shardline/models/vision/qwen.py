"""The towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5. An image keeps its shape, in one tile."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.norm import LayerNorm, RmsNorm
from shardline.layers.two_way import TwoWayAttentions
from shardline.models.config import MAX_LAYERS
from shardline.models.decoder import Residual, in_turn
from shardline.models.vision.pictures import Picture
from shardline.models.vision.tower import (
    BICUBIC,
    CLIP_MEAN,
    CLIP_STD,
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

EPSILON = 1e-6
QWEN25_DEFAULTS = {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14}
QWEN3_DEFAULTS = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
# These are the ids of the image token, and of the two around an image.
TOKENS = {"image": 151_655, "vision_start": 151_652, "vision_end": 151_653}
QWEN3_5_TOKENS = {"image": 248_056, "vision_start": 248_053, "vision_end": 248_054}


class Qwen(Tower):
    def __init__(self, source: TowerSource, defaults: dict[str, int]) -> None:
        super().__init__(source, BICUBIC, CLIP_MEAN, CLIP_STD)
        vision, processor = self.vision.with_defaults(**defaults), source.processor
        self.is_qwen3_5 = str(source.config.values.get("model_type")).startswith("qwen3_5")
        usual_ids = QWEN3_5_TOKENS if self.is_qwen3_5 else TOKENS
        (self.token_id, self.placeholder), (_, start), (_, end) = (
            self.token(*each) for each in usual_ids.items()
        )
        self.marker = f"{start}{self.placeholder}{end}"
        self.width, self.inner = vision.count("hidden_size"), vision.count("intermediate_size")
        self.depth, heads = vision.count("depth", maximum=MAX_LAYERS), vision.count("num_heads", 16)
        vision.require_divisor("num_heads", 4 * heads, "hidden_size", self.width)
        self.patch, self.merge = vision.count("patch_size"), vision.count("spatial_merge_size", 2)
        self.frames = vision.count("temporal_patch_size", 2)
        token_pixels, size = (self.patch * self.merge) ** 2, processor.section("size")
        most = processor.count("max_pixels", size.count("longest_edge", 1_003_520))
        self._max_pixels = min(most, source.limits.max_tokens * token_pixels)
        self._min_pixels = min(
            processor.count("min_pixels", size.count("shortest_edge", 3136)), self._max_pixels
        )
        self.max_tile_tokens = max(1, self._max_pixels // token_pixels)
        self.finish_settings()
        self.root = self.root_of("patch_embed.proj.weight")
        frequencies = frequencies_of(self.theta(10_000.0), self.width // heads // 2)
        rotary = axial({ROW: frequencies, COLUMN: frequencies})
        self.attentions = TwoWayAttentions(self.checkpoint, self.width, heads, True, rotary)

    def _grid(self, width: int, height: int) -> Grid:
        """Each side is rounded to whole tokens, once the area is within its limits."""
        step = self.patch * self.merge
        sides = [round(side / step) for side in (height, width)]
        if math.prod(sides) * step**2 > self._max_pixels:
            shrinking = math.sqrt(width * height / self._max_pixels)
            sides = [max(1, math.floor(side / shrinking / step)) for side in (height, width)]
        elif math.prod(sides) * step**2 < self._min_pixels:
            growth = math.sqrt(self._min_pixels / (width * height))
            sides = [math.ceil(side * growth / step) for side in (height, width)]
        # Only a very narrow image can still have too many.
        return Grid(*(min(side, self.max_tile_tokens // min(sides)) for side in sides))

    def layout(self, width: int, height: int) -> Layout:
        grid = self._grid(width, height)
        return self.grid_layout(grid, self.placeholder * (grid.rows * grid.columns))

    def cut(self, picture: Picture) -> Iterator[Picture]:
        grid, step = self._grid(*picture.size), self.patch * self.merge
        yield self.resized(picture, grid.columns * step, grid.rows * step)

    def merger(self, norm: Layer, first: str, second: str) -> Layer:
        """It takes a row for each patch."""
        joined = self.width * self.merge**2
        up, down = (
            self.linear(first, joined, joined, True),
            self.linear(second, self.source.text_width, joined, True),
        )
        return lambda ops, x: down(ops, ops.activate(up(ops, norm(ops, x)), "gelu"))


class Qwen25(Qwen):
    """Most of its layers attend within windows."""

    def __init__(self, source: TowerSource) -> None:
        super().__init__(source, QWEN25_DEFAULTS)
        root, width = self.root, self.width
        self.window = max(1, self.vision.count("window_size", 112) // self.merge // self.patch)
        unwindowed = self.vision.indexes("fullatt_block_indexes", (7, 15, 23, 31))
        activation = self.activation("hidden_act", "silu")
        layers: list[Layer] = [self.patch_embedding(f"{root}patch_embed.proj", width, has_bias=False)]
        for index in range(self.depth):
            at = f"{root}blocks.{index}"
            attention = self.attentions.read(f"{at}.attn.qkv", f"{at}.attn.proj", index not in unwindowed)
            modules = [f"{at}.mlp.{role}_proj" for role in ("gate", "up", "down")]
            mlp = self.mlp(modules, width, self.inner, activation, has_bias=True)
            norms = [RmsNorm(self.checkpoint, f"{at}.norm{place}", width, EPSILON) for place in (1, 2)]
            layers += [Residual(norms[0], attention), Residual(norms[1], mlp)]
        self._layers = in_turn(*layers)
        # An RMS norm takes each patch's columns by themselves.
        norm = RmsNorm(self.checkpoint, f"{root}merger.ln_q", width, EPSILON)
        self._merger = self.merger(in_turn(self.merged, norm), f"{root}merger.mlp.0", f"{root}merger.mlp.2")

    def encode(self, ops: Ops, patches: Value, positions: Value | None) -> Value:
        return self._layers(ops, patches)

    def logits(self, ops: Ops, hidden: Value) -> Value:
        return self._merger(ops, hidden)


class Qwen3(Qwen):
    """It stretches a learnt grid of positions over the image.

    Qwen3-VL also gives some earlier layers' results.
    """

    def __init__(self, source: TowerSource) -> None:
        super().__init__(source, QWEN3_DEFAULTS)
        root, width = self.root, self.width
        self._taps = [] if self.is_qwen3_5 else self.vision.indexes("deepstack_visual_indexes", (8, 16, 24))
        if sorted(set(self._taps) & set(range(self.depth))) != self._taps:
            self.vision.refuse("deepstack_visual_indexes", f"some of the {self.depth} layers, in order")
        self.deep_layers, self.position_width = len(self._taps), width
        activation = self.activation("hidden_act", "gelu_pytorch_tanh")
        places = self.vision.count("num_position_embeddings", 2304)
        self.finish_settings()
        self._positions = self.on_host(f"{root}pos_embed.weight", (places, width))
        self._embedding = self.patch_embedding(f"{root}patch_embed.proj", width, has_bias=True)

        def norm(module: str, size: int = width) -> LayerNorm:
            return LayerNorm(self.checkpoint, module, size, EPSILON)

        def layer(at: str) -> Layer:
            attention = self.attentions.read(f"{at}.attn.qkv", f"{at}.attn.proj")
            mlp = self.mlp(
                [f"{at}.mlp.linear_fc1", f"{at}.mlp.linear_fc2"], width, self.inner, activation, True
            )
            return in_turn(Residual(norm(f"{at}.norm1"), attention), Residual(norm(f"{at}.norm2"), mlp))

        def merger(at: str, is_deep: bool) -> Layer:
            first = (
                in_turn(self.merged, norm(f"{at}.norm", width * self.merge**2)) if is_deep else self.merged
            )
            return self.merger(first, f"{at}.linear_fc1", f"{at}.linear_fc2")

        self._layers = [layer(f"{root}blocks.{index}") for index in range(self.depth)]
        self._last_norm = norm(f"{root}merger.norm")
        self._mergers = [merger(f"{root}merger", is_deep=False)]
        self._mergers += [
            merger(f"{root}deepstack_merger_list.{index}", True) for index in range(self.deep_layers)
        ]

    def embed_positions(self, rows: Indexes, columns: Indexes, grid: Grid) -> Tensor:
        side = math.isqrt(len(self._positions.values))
        learnt = self._positions.values[: side**2].view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = functional.interpolate(learnt, grid, mode="bilinear", align_corners=True)
        by_place: Tensor = stretched[0].permute(1, 2, 0)
        return by_place[torch.from_numpy(rows), torch.from_numpy(columns)]

    def encode(self, ops: Ops, patches: Value, positions: Value | None) -> Value:
        assert positions
        x, tapped = ops.add(positions, self._embedding(ops, patches)), []
        for index, layer in enumerate(self._layers):
            x = layer(ops, x)
            tapped += [x] if index in self._taps else []
        return ops.concatenate([self._last_norm(ops, x), *tapped])

    def logits(self, ops: Ops, hidden: Value) -> Value:
        results = ops.columns(hidden, [self.width] * len(self._mergers))
        return ops.concatenate([merger(ops, x) for merger, x in zip(self._mergers, results, strict=True)])
