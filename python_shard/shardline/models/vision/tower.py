"""What all vision towers share.

A tower is a graph of its own, which takes one tile of an image in a step, with a row for each patch. Two-way
attention does not mind their order, so the patches that become one token follow each other, and the `logits`
entry point joins them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.graph.attributes import Activation, GivenRows, Rotary
from shardline.graph.inputs import Capacity
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.linear import ColumnParallelLinear, StoredAs
from shardline.layers.mlp import Mlp
from shardline.models.config import ACTIVATIONS, Config
from shardline.models.vision.pictures import BadImage, Picture
from shardline.problems import Problem
from shardline.proto import control_pb2 as control
from shardline.weights.checkpoint import Checkpoint
from shardline.weights.handles import Vector
from shardline.weights.sources.stored import Flattened

Indexes = NDArray[np.int64]
# A rotary's `axes` name these.
TIME, ROW, COLUMN = range(3)
# These are Pillow's numbers for its filters.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HALVES = (0.5, 0.5, 0.5)
QUICK_GELU_SLOPE = 1.702


@dataclass(frozen=True)
class TowerSource:
    # This is the whole checkpoint's config.
    config: Config
    processor: Config
    checkpoint: Checkpoint
    # The width of the text model.
    text_width: int
    limits: control.Images


class Grid(NamedTuple):
    rows: int
    columns: int


@dataclass(frozen=True)
class Layout:
    # This takes the placeholder's place in the prompt.
    text: str
    # These are the image tokens in it. Where there is one tile, they have this grid.
    tokens: int
    grid: Grid


@dataclass(frozen=True)
class Tile:
    # `[patches, width]`: each patch's values, and then any embedding of its position.
    given: Tensor
    # `[patches, 3]`.
    axis_positions: Indexes
    # `[patches]`: the number of each one's window. A window's patches follow each other.
    windows: Indexes
    # `[tokens]`: the first patch of each token, in the order of the prompt.
    firsts: Indexes


class Tower(ABC):
    """Making one reads its settings, and asks for its tensors."""

    # A patch has so many pixels on each side, and a token so many patches.
    patch: int
    merge = 1
    # A window has so many tokens on each side, if there are windows.
    window = 0
    # One tile gives at most so many tokens.
    max_tile_tokens: int
    # The width of the position embedding that comes with each patch.
    position_width = 0
    # How often a patch repeats the picture, where the model also takes videos.
    frames = 1
    # Whether a patch lists each pixel's colours together, or each colour's pixels.
    interleaves_colours = False
    # So many rows come before the patches, and so many of all rows give no token.
    leading_rows = skipped_rows = 0
    # The text model adds further features after so many of its first layers (DeepStack).
    deep_layers = 0
    # What `control.Images` says of these.
    token_id: int
    marker: str
    placeholder: str

    def __init__(
        self, source: TowerSource, resample: int, mean: Sequence[float], deviation: Sequence[float]
    ) -> None:
        """The arguments are the processor's defaults."""
        self.source, self.checkpoint = source, source.checkpoint
        self.vision, processor = source.config.section("vision_config"), source.processor
        # These are read on the host, and not by the graph.
        self.host_tables: list[HostTable] = []
        self.spellings: dict[int, str] = {}
        self._resample = processor.count("resample", resample, maximum=5, minimum=0)
        self.require_of_processor(do_resize=True)
        values = np.arange(256.0)
        if processor.flag("do_rescale", True):
            values *= processor.number("rescale_factor", 1 / 255)
        self.mean = _per_colour(processor, "image_mean", mean)
        # `[3, 256]`: what each level of each colour becomes.
        self.levels = np.tile(values.astype(np.float32), (3, 1))
        if processor.flag("do_normalize", True):
            self.levels = (self.levels - self.mean) / _per_colour(processor, "image_std", deviation)

    @abstractmethod
    def layout(self, width: int, height: int) -> Layout: ...

    @abstractmethod
    def cut(self, picture: Picture) -> Iterator[Picture]:
        """Gives the tiles, resized."""

    @abstractmethod
    def encode(self, ops: Ops, patches: Value, positions: Value | None) -> Value:
        """Gives a row for each patch."""

    @abstractmethod
    def logits(self, ops: Ops, hidden: Value) -> Value:
        """Gives `[tokens, (1 + deep_layers) * text width]`."""

    def embed_positions(self, rows: Indexes, columns: Indexes, grid: Grid) -> Tensor:
        """Gives `[leading_rows + patches, position_width]`."""
        return torch.zeros(len(rows), 0)

    @property
    def max_tokens(self) -> int:
        return self.max_tile_tokens

    @property
    def patch_values(self) -> int:
        return 3 * self.frames * self.patch**2

    @property
    def capacity(self) -> Capacity:
        rows = self.max_tile_tokens * self.merge**2 + self.skipped_rows
        return Capacity(rows, 1, rows, min_logits_rows=self.max_tile_tokens)

    def hidden(self, ops: Ops) -> Value:
        table = GivenRows(self.patch_values + self.position_width)
        positions = (
            ops.look_up(table, self.patch_values, self.position_width) if self.position_width else None
        )
        return self.encode(ops, ops.look_up(table, 0, self.patch_values), positions)

    def tiles(self, picture: Picture) -> Iterator[Tile]:
        """Resizes at once, so that the picture can be freed. Each tile's rows are made when it is reached."""
        return map(self._tile, [np.asarray(tile) for tile in self.cut(picture)])

    def _tile(self, pixels: NDArray[np.uint8]) -> Tile:
        patch, merge = self.patch, self.merge
        grid = Grid(pixels.shape[0] // patch, pixels.shape[1] // patch)
        token_rows, token_columns = np.divmod(
            np.arange(grid.rows * grid.columns // merge**2), grid.columns // merge
        )
        window = self.window or max(grid)
        windows = token_rows // window * grid.columns + token_columns // window
        order = windows.argsort(kind="stable")
        inner_rows, inner_columns = np.divmod(np.arange(merge**2), merge)
        rows = (token_rows[order, None] * merge + inner_rows).ravel()
        columns = (token_columns[order, None] * merge + inner_columns).ravel()

        by_patch = pixels[: grid.rows * patch, : grid.columns * patch].reshape(grid.rows, patch, -1, patch, 3)
        chosen = by_patch[rows, :, columns]  # [patches, patch, patch, 3]
        planes = [
            self.levels[colour].take(chosen[..., colour]) for colour in range(3) for _ in range(self.frames)
        ]
        values = np.stack(planes, axis=3 if self.interleaves_colours else 1).reshape(len(rows), -1)
        given = torch.zeros(self.leading_rows + len(rows), self.patch_values + self.position_width)
        given[self.leading_rows :, : self.patch_values] = torch.from_numpy(values)
        given[:, self.patch_values :] = self.embed_positions(rows, columns, grid)
        axis_positions = np.stack([np.zeros_like(rows), rows, columns], axis=1)
        firsts = order.argsort() * merge**2 if merge > 1 else np.arange(self.skipped_rows, len(given))
        return Tile(given, axis_positions, windows[order].repeat(merge**2), firsts)

    # The rest helps to build a tower.

    def resized(self, picture: Picture, width: int, height: int) -> Picture:
        return picture.resize((width, height), self._resample)

    def grid_layout(self, grid: Grid, text: str) -> Layout:
        if not 0 < grid.rows * grid.columns <= self.max_tile_tokens:
            raise BadImage(
                f"is too narrow for its length to fit the {self.max_tile_tokens} tokens of an image"
            )
        return Layout(text, grid.rows * grid.columns, grid)

    def require_of_processor(self, **wanted: bool) -> None:
        for key, value in wanted.items():
            if self.source.processor.flag(key, value) != value:
                self.source.processor.refuse(key, str(value).lower())

    def token(self, role: str, default: int) -> tuple[int, str]:
        """Gives the id and the spelling of the token that the config names as `{role}_token_id`."""
        key = f"{role}_token_id"
        config = self.source.config.with_aliases(**{key: f"{role}_token_index"})
        token = config.count(key, default, minimum=0)
        if token not in self.source.limits.spellings:
            raise Problem(
                "tokenizer", key, f"the tokenizer lacks the added token {token}, which is the `{key}`"
            )
        self.spellings[token] = self.source.limits.spellings[token]
        return token, self.spellings[token]

    def finish_settings(self) -> None:
        self.source.config.finish()
        self.source.processor.finish()

    def root_of(self, ending: str) -> str:
        """Gives what comes before this ending in a tensor's name, which depends on who saved the model."""
        names = (name for name in self.checkpoint.tensor_index.tensors if f".{name}".endswith(f".{ending}"))
        return next(names, ending).removesuffix(ending)

    def linear(self, module: str, outputs: int, inputs: int, has_bias: bool) -> ColumnParallelLinear:
        """Reads a module that every rank holds whole."""
        return ColumnParallelLinear.whole(self.checkpoint, module, outputs, inputs, StoredAs(bias=has_bias))

    def patch_embedding(self, module: str, outputs: int, has_bias: bool) -> ColumnParallelLinear:
        """A convolution whose stride is its size is a matmul on each patch."""
        tensors, name = self.checkpoint.tensor_index.tensors, f"{module}.weight"
        while name in tensors and len(shape := tensors[name].shape) > 2:
            tensors[name] = Flattened(name, (*shape[:-2], shape[-2] * shape[-1]), tensors[name])
        return self.linear(module, outputs, self.patch_values, has_bias)

    def mlp(
        self, modules: Sequence[str], hidden: int, inner: int, activation: Activation | None, has_bias: bool
    ) -> Layer:
        """The last of the modules is the down projection. No activation stands for CLIP's."""
        *ups, down = modules
        mlp = Mlp(
            self.checkpoint, ups, down, hidden, inner, activation or "identity", StoredAs(bias=has_bias)
        )

        def with_quick_gelu(ops: Ops, x: Value) -> Value:
            projected = mlp.up(ops, x)
            return mlp.down(ops, ops.activate(ops.scale(projected, QUICK_GELU_SLOPE), "sigmoid", projected))

        return mlp if activation else with_quick_gelu

    def activation(self, key: str, default: str) -> Activation | None:
        options: dict[str, Activation | None] = {**ACTIVATIONS, "quick_gelu": None}
        return self.vision.choice(key, default, options)

    def on_host(self, name: str, shape: tuple[int, ...]) -> "HostTable":
        self.host_tables.append(table := HostTable(self.checkpoint.whole(name, shape), shape))
        self.checkpoint.weights.remove(table.vector)
        return table

    def merged(self, ops: Ops, x: Value) -> Value:
        """Takes a row for each patch, and gives `[tokens, merge * merge * width]`."""
        return ops.concatenate([ops.select_rows(x, shift=shift) for shift in range(self.merge**2)])

    def averaged(self, ops: Ops, x: Value, factor: float = 1.0) -> Value:
        return ops.scale(ops.mix_streams(self.merged(ops, x), None, x.width, 1), factor / self.merge**2)

    def theta(self, default: float) -> float:
        return self.vision.section("rope_parameters").number(
            "rope_theta", self.vision.number("rope_theta", default)
        )


@dataclass
class HostTable:
    vector: Vector
    shape: tuple[int, ...]

    @cached_property
    def values(self) -> Tensor:
        return self.vector.load().view(self.shape)


def frequencies_of(theta: float, width: int) -> Tensor:
    """Gives RoPE's `[width / 2]`."""
    frequencies: Tensor = 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    return frequencies


def axial(by_axis: dict[int, Tensor]) -> Rotary:
    """Takes each axis's frequencies."""
    frequencies = torch.cat(list(by_axis.values()))
    return Rotary(lambda _: frequencies, axes=tuple(axis for axis, own in by_axis.items() for _ in own))


def _per_colour(processor: Config, key: str, default: Sequence[float]) -> NDArray[np.float32]:
    """Gives `[3, 1]`."""
    values = processor.values.get(key, default)
    values = [values] * 3 if isinstance(values, int | float) else values or default
    if not (
        isinstance(values, list | tuple)
        and len(values) == 3
        and all(isinstance(x, int | float) for x in values)
    ):
        processor.refuse(key, "a list of 3 numbers")
        values = default
    return np.array(values, np.float32)[:, None]
