"""LLaVA and Mistral 3: some layers' results of CLIP, SigLIP or Pixtral, and then an MLP."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.norm import RmsNorm
from shardline.layers.two_way import TwoWayAttentions
from shardline.models.config import ACTIVATIONS, MAX_LAYERS
from shardline.models.decoder import Residual, in_turn
from shardline.models.vision.pictures import Picture
from shardline.models.vision.siglip import SquareEncoder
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
from shardline.weights.sources.stored import Pieces, View, batches, read_matrix

# A picture is cut or shrunk beforehand if resizing or padding it would give more pixels than this.
MAX_INTERMEDIATE_PIXELS = 1 << 22
ROW_END, IMAGE_END = "[IMG_BREAK]", "[IMG_END]"
PIXTRAL_EPSILON = 1e-5


def build(source: TowerSource) -> Tower:
    kinds = {"clip_vision_model": Llava, "siglip_vision_model": Llava, "pixtral": Pixtral}
    return source.config.section("vision_config").choice("model_type", "clip_vision_model", kinds)(source)


class Projected(Tower):
    """What the two share."""

    _layers: Sequence[Layer]

    def __init__(self, source: TowerSource, default_token: int) -> None:
        super().__init__(source, BICUBIC, CLIP_MEAN, CLIP_STD)
        self.token_id, self.placeholder = self.token("image", default_token)
        self.marker = self.placeholder

    def read_taps(self, depth: int, default: int) -> None:
        """A tap is the result of so many layers."""
        key, config = "vision_feature_layer", self.source.config
        given = config.values.get(key, default)
        taps = config.with_values(**{key: given if isinstance(given, list) else [given]}).indexes(key)
        if not taps or not all(-depth - 1 <= tap <= depth for tap in taps):
            config.refuse(key, f"one or more of the {depth} layers")
        self._taps = [tap % (depth + 1) for tap in taps]
        self.finish_settings()

    def read_projector(self, width: int, has_bias: bool) -> Layer:
        config, text_width = self.source.config, self.source.text_width
        activation = config.choice("projector_hidden_act", "gelu", ACTIVATIONS)
        has_bias = config.flag("multimodal_projector_bias", has_bias)
        at = f"{self.root_of('multi_modal_projector.linear_1.weight')}multi_modal_projector"
        first = self.linear(f"{at}.linear_1", text_width, width * len(self._taps), has_bias)
        second = self.linear(f"{at}.linear_2", text_width, text_width, has_bias)
        return lambda ops, x: second(ops, ops.activate(first(ops, x), activation))

    def tapped(self, ops: Ops, x: Value) -> Value:
        results = [x]
        for layer in self._layers:
            results.append(layer(ops, results[-1]))
        return ops.concatenate([results[tap] for tap in self._taps])


class Llava(Projected):
    """An image becomes one square: its middle, or all of it padded or stretched."""

    def __init__(self, source: TowerSource) -> None:
        super().__init__(source, 32_000)
        is_clip, processor = self.vision.values.get("model_type") != "siglip_vision_model", source.processor
        self._encoder = encoder = SquareEncoder(self, is_clip)
        size = processor.values.get("size")
        self._shortest = (
            size if type(size) is int else processor.section("size").optional_count("shortest_edge")
        )
        if self._shortest:
            self.require_of_processor(do_center_crop=True)
            if self._shortest < encoder.size:
                processor.refuse("size", f"at least the tower's {encoder.size}")
        self._pads = processor.flag("do_pad", False) and "Llava" in str(
            processor.values.get("image_processor_type")
        )
        strategy = "vision_feature_select_strategy"
        self.skipped_rows = source.config.choice(strategy, "default", {"default": 1, "full": 0})
        self.max_tile_tokens = encoder.side**2 + self.leading_rows - self.skipped_rows
        self.read_taps(encoder.depth, -2)
        self._layers = encoder.layers(max(self._taps))
        self._projector = self.read_projector(encoder.width, has_bias=True)

    def layout(self, width: int, height: int) -> Layout:
        return self.grid_layout(Grid(1, self.max_tile_tokens), self.placeholder * self.max_tile_tokens)

    def cut(self, picture: Picture) -> Iterator[Picture]:
        size = self._encoder.size
        picture = self._padded(picture) if self._pads else picture
        if not self._shortest:
            yield self.resized(picture, size, size)
            return
        shorter = min(picture.size)
        if self._shortest**2 * max(picture.size) // shorter > MAX_INTERMEDIATE_PIXELS:
            picture = _middle(picture, min(picture.width, 3 * shorter), min(picture.height, 3 * shorter))
        width, height = (int(self._shortest * side / shorter) for side in picture.size)
        yield _middle(self.resized(picture, width, height), size, size)

    def _padded(self, picture: Picture) -> Picture:
        from PIL import Image

        if max(picture.size) ** 2 > max(MAX_INTERMEDIATE_PIXELS, 2 * picture.width * picture.height):
            factor = math.isqrt(MAX_INTERMEDIATE_PIXELS) / max(picture.size)
            picture = self.resized(picture, *(max(1, int(side * factor)) for side in picture.size))
        side = max(picture.size)
        square = Image.new("RGB", (side, side), tuple(int(255 * float(mean)) for mean in self.mean[:, 0]))
        square.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
        return square

    def embed_positions(self, rows: Indexes, columns: Indexes, grid: Grid) -> Tensor:
        return self._encoder.embed_positions(rows, columns)

    def encode(self, ops: Ops, patches: Value, positions: Value | None) -> Value:
        return self.tapped(ops, self._encoder.embed(ops, patches, positions))

    def logits(self, ops: Ops, hidden: Value) -> Value:
        return self._projector(ops, ops.select_rows(hidden))


def _middle(picture: Picture, width: int, height: int) -> Picture:
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))


class Pixtral(Projected):
    """An image keeps its shape, and a token ends each row. Mistral 3 also merges neighbouring patches."""

    def __init__(self, source: TowerSource) -> None:
        super().__init__(source, 10)
        vision, config, checkpoint = self.vision, source.config, self.checkpoint
        is_mistral3 = config.values.get("model_type") == "mistral3"
        width, inner = vision.count("hidden_size", 1024), vision.count("intermediate_size", 4096)
        heads, depth = (
            vision.count("num_attention_heads", 16),
            vision.count("num_hidden_layers", 24, MAX_LAYERS),
        )
        vision.require_divisor("num_attention_heads", 4 * heads, "hidden_size", width)
        activation = vision.choice("hidden_act", "gelu", ACTIVATIONS)
        self.patch = vision.count("patch_size", 16)
        self.merge = config.count("spatial_merge_size", 2) if is_mistral3 else 1
        self._longest = source.processor.section("size").count("longest_edge", 1024)
        self.max_tile_tokens = min(
            ceil_div(self._longest, self.patch * self.merge) ** 2, source.limits.max_tokens
        )
        frequencies = frequencies_of(self.theta(10_000.0), width // heads)
        self.read_taps(depth, -1 if is_mistral3 else -2)

        root = self.root_of("patch_conv.weight")
        first_norm = RmsNorm(checkpoint, f"{root}ln_pre", width, PIXTRAL_EPSILON)
        self._embedding = in_turn(
            self.patch_embedding(f"{root}patch_conv", width, has_bias=False), first_norm
        )
        rotary = axial({ROW: frequencies[::2], COLUMN: frequencies[1::2]})
        attentions = TwoWayAttentions(checkpoint, width, heads, False, rotary)

        def layer(at: str) -> Layer:
            attention = attentions.read(
                tuple(f"{at}.attention.{role}_proj" for role in "qkv"), f"{at}.attention.o_proj"
            )
            modules = [f"{at}.feed_forward.{role}_proj" for role in ("gate", "up", "down")]
            norms = [
                RmsNorm(checkpoint, f"{at}.{name}_norm", width, PIXTRAL_EPSILON)
                for name in ("attention", "ffn")
            ]
            mlp = self.mlp(modules, width, inner, activation, has_bias=False)
            return in_turn(Residual(norms[0], attention), Residual(norms[1], mlp))

        self._layers = [layer(f"{root}transformer.layers.{index}") for index in range(max(self._taps))]
        self._projector = self.read_projector(width, has_bias=not is_mistral3)
        if is_mistral3:
            self._projector = in_turn(*self._read_merger(width), self._projector)

    def _read_merger(self, width: int) -> list[Layer]:
        at, tensors = self.root_of("patch_merger.merging_layer.weight"), self.checkpoint.tensor_index.tensors
        name, shape = f"{at}patch_merger.merging_layer", (width, width * self.merge**2)
        if (stored := tensors.get(f"{name}.weight")) and stored.shape == shape:
            tensors[f"{name}.weight"] = ByPatch(stored.name, shape, stored)
        epsilon = self.source.config.section("text_config").number("rms_norm_eps", 1e-6)
        return [
            RmsNorm(self.checkpoint, f"{at}norm", width, epsilon),
            self.linear(name, *shape, has_bias=False),
        ]

    def _grid(self, width: int, height: int) -> Grid:
        step, longest = self.patch * self.merge, self._longest
        while True:
            ratio = max(1.0, width / longest, height / longest)
            grid = Grid(*(max(1, ceil_div(math.floor(side / ratio), step)) for side in (height, width)))
            if grid.rows * grid.columns <= self.max_tile_tokens:
                return grid
            longest -= step

    def layout(self, width: int, height: int) -> Layout:
        grid = self._grid(width, height)
        return self.grid_layout(grid, ROW_END.join([self.placeholder * grid.columns] * grid.rows) + IMAGE_END)

    def cut(self, picture: Picture) -> Iterator[Picture]:
        grid, step = self._grid(*picture.size), self.patch * self.merge
        yield self.resized(picture, grid.columns * step, grid.rows * step)

    def encode(self, ops: Ops, patches: Value, positions: Value | None) -> Value:
        return self.tapped(ops, self._embedding(ops, patches))

    def logits(self, ops: Ops, hidden: Value) -> Value:
        return self._projector(ops, self.merged(ops, hidden))


@dataclass(frozen=True)
class ByPatch(View):
    """Mistral 3's merging layer, whose inputs go by dimension and then by patch, with the two swapped."""

    def read(self, rows: range, columns: range) -> Pieces:
        for first, some in batches(rows, self.shape[1] * self.dtype.itemsize):
            by_dimension = read_matrix(self.base, some).view(len(some), self.shape[0], -1)
            yield first, torch.flatten(by_dimension.mT, 1)[:, columns.start : columns.stop]
