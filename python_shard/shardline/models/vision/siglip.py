"""SigLIP's and CLIP's encoder, and Idefics3's and Gemma 3's towers, which are SigLIP with a connector."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.linear import ColumnParallelLinear, StoredAs
from shardline.layers.norm import LayerNorm, RmsNorm
from shardline.layers.two_way import TwoWayAttentions
from shardline.models.config import MAX_LAYERS
from shardline.models.decoder import Residual, in_turn, unchanged
from shardline.models.vision.pictures import Picture
from shardline.models.vision.tower import BILINEAR, HALVES, LANCZOS, Grid, Indexes, Layout, Tower, TowerSource

# Idefics3 first holds an image's longer side to this.
LONGEST_SIDE = 4096
AROUND_TILE, WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"


class SquareEncoder:
    """It takes square tiles, and has a learnt embedding for each place."""

    def __init__(self, tower: Tower, is_clip: bool = False) -> None:
        vision, checkpoint = tower.vision, tower.checkpoint
        self.width = width = tower.position_width = vision.count("hidden_size", 768)
        inner, heads = vision.count("intermediate_size", 3072), vision.count("num_attention_heads", 12)
        vision.require_divisor("num_attention_heads", heads, "hidden_size", width)
        self.depth = vision.count("num_hidden_layers", 12, MAX_LAYERS)
        self.size = vision.count("image_size", 224)
        tower.patch = vision.count("patch_size", 32 if is_clip else 16, maximum=self.size)
        self.side = self.size // tower.patch
        self.epsilon = vision.number("layer_norm_eps", 1e-5 if is_clip else 1e-6)
        self._activation = tower.activation("hidden_act", "quick_gelu" if is_clip else "gelu_pytorch_tanh")
        tower.finish_settings()

        self._tower, self._inner = tower, inner
        self._root = root = tower.root_of("embeddings.patch_embedding.weight")
        self._embedding = tower.patch_embedding(
            f"{root}embeddings.patch_embedding", width, has_bias=not is_clip
        )
        tower.leading_rows = int(is_clip)
        rows = self.side**2 + tower.leading_rows
        self._positions = tower.on_host(f"{root}embeddings.position_embedding.weight", (rows, width))
        self._class = tower.on_host(f"{root}embeddings.class_embedding", (width,)) if is_clip else None
        self._first_norm = self.norm("pre_layrnorm") if is_clip else unchanged
        self._attentions = TwoWayAttentions(checkpoint, width, heads, has_bias=True)

    def norm(self, module: str) -> LayerNorm:
        return LayerNorm(self._tower.checkpoint, self._root + module, self.width, self.epsilon)

    def layers(self, count: int | None = None) -> list[Layer]:
        return [
            self._layer(f"encoder.layers.{index}") for index in range(self.depth if count is None else count)
        ]

    def embed(self, ops: Ops, patches: Value, positions: Value | None) -> Value:
        assert positions
        return self._first_norm(ops, ops.add(positions, self._embedding(ops, patches)))

    def embed_positions(self, rows: Indexes, columns: Indexes) -> Tensor:
        table = self._positions.values
        places = torch.from_numpy(rows * self.side + columns)
        return (
            torch.cat([table[:1] + self._class.values, table[1 + places]]) if self._class else table[places]
        )

    def _layer(self, name: str) -> Layer:
        at = self._root + name
        qkv = tuple(f"{at}.self_attn.{role}_proj" for role in "qkv")
        attention = self._attentions.read(qkv, f"{at}.self_attn.out_proj")
        mlp = self._tower.mlp(
            [f"{at}.mlp.fc1", f"{at}.mlp.fc2"], self.width, self._inner, self._activation, True
        )
        norms = [self.norm(f"{name}.layer_norm{index}") for index in (1, 2)]
        return in_turn(Residual(norms[0], attention), Residual(norms[1], mlp))


class Idefics3(Tower):
    """SmolVLM is this too. An image is cut into square tiles, and a thumbnail follows them."""

    def __init__(self, source: TowerSource) -> None:
        super().__init__(source, LANCZOS, HALVES, HALVES)
        self.vision = self.vision.with_defaults(hidden_size=1152, num_attention_heads=16, patch_size=32)
        self.token_id, self.placeholder = self.token("image", 128_257)
        self.marker, processor = self.placeholder, source.processor
        self.merge = source.config.count("scale_factor", 2)
        self._splits = processor.flag("do_image_splitting", True)
        self._size = processor.section("max_image_size").count("longest_edge", 364)
        self._encoder = encoder = SquareEncoder(self)
        self._side = self._size // self.patch
        source.config.require_divisor("scale_factor", self.merge, "max_image_size", self._side)
        self.max_tile_tokens = (self._side // self.merge) ** 2
        self._longest = min(processor.section("size").count("longest_edge", 4 * 364), LONGEST_SIDE)
        while self.max_tokens > source.limits.max_tokens and self._longest > self._size:
            self._longest = (self._longest - 1) // self._size * self._size
        self.finish_settings()
        self._layers = in_turn(*encoder.layers(), encoder.norm("post_layernorm"))
        projection = f"{self.root_of('modality_projection.proj.weight')}modality_projection.proj"
        self._projection = self.linear(projection, source.text_width, encoder.width * self.merge**2, False)

    @property
    def max_tokens(self) -> int:
        tiles = ceil_div(self._longest, self._size) ** 2 if self._splits else 1
        return self.max_tile_tokens * (tiles + (tiles > 1))

    def layout(self, width: int, height: int) -> Layout:
        grid, tile = (
            self._tile_grid(*self._first_size(width, height)),
            self.placeholder * self.max_tile_tokens,
        )
        thumbnail = f"{AROUND_TILE}{WHOLE_IMAGE}{tile}{AROUND_TILE}"
        if grid == (1, 1):
            return Layout(thumbnail, self.max_tile_tokens, grid)
        lines = (
            "".join(f"{AROUND_TILE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(grid.columns))
            for row in range(grid.rows)
        )
        tokens = self.max_tile_tokens * (grid.rows * grid.columns + 1)
        return Layout("\n".join([*lines, "", thumbnail]), tokens, grid)

    def cut(self, picture: Picture) -> Iterator[Picture]:
        size, picture = self._size, self.resized(picture, *self._first_size(*picture.size))
        grid = self._tile_grid(*picture.size)
        picture = self.resized(picture, grid.columns * size, grid.rows * size)
        for top in range(0, picture.height, size):
            for left in range(0, picture.width, size):
                yield picture.crop((left, top, left + size, top + size))
        if grid != (1, 1):
            yield self.resized(picture, size, size)

    def _first_size(self, width: int, height: int) -> tuple[int, int]:
        """The longer side becomes `size`, and the other an even number."""
        ratio = width / height
        shorter = int(self._longest / ratio if width >= height else self._longest * ratio)
        shorter = max(1, shorter + shorter % 2)
        return (self._longest, shorter) if width >= height else (shorter, self._longest)

    def _tile_grid(self, width: int, height: int) -> Grid:
        if not self._splits:
            return Grid(1, 1)
        ratio, along = width / height, ceil_div(max(width, height), self._size)
        shorter = int(along * self._size / ratio if width >= height else along * self._size * ratio)
        across = max(1, ceil_div(shorter, self._size))
        return Grid(across, along) if width >= height else Grid(along, across)

    def embed_positions(self, rows: Indexes, columns: Indexes, grid: Grid) -> Tensor:
        """A patch takes the place that its fraction of the side falls in, with float32's rounding."""
        side = self._encoder.side
        fractions = torch.arange(self._side, dtype=torch.float32) * (1.0 / torch.tensor(self._side))
        places = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True).numpy()
        return self._encoder.embed_positions(places[rows], places[columns])

    def encode(self, ops: Ops, patches: Value, positions: Value | None) -> Value:
        return self._layers(ops, self._encoder.embed(ops, patches, positions))

    def logits(self, ops: Ops, hidden: Value) -> Value:
        return self._projection(ops, self.merged(ops, hidden))


class Gemma3(Tower):
    """An image is stretched to one square, whose patches are averaged to a fixed number of tokens."""

    def __init__(self, source: TowerSource) -> None:
        super().__init__(source, BILINEAR, HALVES, HALVES)
        self.token_id, image = self.token("image", 262_144)
        (_, self.marker), (_, end) = self.token("boi", 255_999), self.token("eoi", 256_000)
        self.placeholder = self.marker
        self.require_of_processor(do_pan_and_scan=False)
        self.max_tile_tokens = source.config.count("mm_tokens_per_image", 256)
        self._text = f"\n\n{self.marker}{image * self.max_tile_tokens}{end}\n\n"
        self._encoder = encoder = SquareEncoder(self)
        self._side = int(self.max_tile_tokens**0.5)
        self.merge = max(1, encoder.side // self._side)
        if encoder.side**2 != self.max_tile_tokens * self.merge**2:
            source.config.refuse(
                "mm_tokens_per_image", f"a square that divides the {encoder.side**2} patches"
            )
        self.finish_settings()
        self._layers = in_turn(*encoder.layers(), encoder.norm("post_layernorm"))
        root, tensors = self.root_of("mm_input_projection_weight"), self.checkpoint.tensor_index.tensors
        self._norm = RmsNorm(
            self.checkpoint, f"{root}mm_soft_emb_norm", encoder.width, encoder.epsilon, offset=1.0
        )
        if weight := tensors.pop(f"{root}mm_input_projection_weight", None):
            tensors[f"{root}mm_input_projection.weight"] = weight
        self._projection = ColumnParallelLinear.whole(
            self.checkpoint,
            f"{root}mm_input_projection",
            source.text_width,
            encoder.width,
            StoredAs(transposed=True),
        )

    def layout(self, width: int, height: int) -> Layout:
        return self.grid_layout(Grid(self._side, self._side), self._text)

    def cut(self, picture: Picture) -> Iterator[Picture]:
        yield self.resized(picture, self._encoder.size, self._encoder.size)

    def embed_positions(self, rows: Indexes, columns: Indexes, grid: Grid) -> Tensor:
        return self._encoder.embed_positions(rows, columns)

    def encode(self, ops: Ops, patches: Value, positions: Value | None) -> Value:
        return self._layers(ops, self._encoder.embed(ops, patches, positions))

    def logits(self, ops: Ops, hidden: Value) -> Value:
        return self._projection(ops, self._norm(ops, self.averaged(ops, hidden)))
