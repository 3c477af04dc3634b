"""What images change in the text model: features replace embeddings, and may turn and attend otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from shardline.graph.attributes import GivenRows, Rotary
from shardline.graph.cache import CacheKind
from shardline.graph.graph import Graph
from shardline.graph.inputs import StepInput
from shardline.graph.nodes import Attend, Node, Rotate, Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.models.config import Config
from shardline.models.decoder import Decoder, in_turn
from shardline.models.rotary import rotary_section
from shardline.models.vision.tower import COLUMN, ROW, TIME

# These say how many pairs of a head turn by an image token's time, row and column (M-RoPE).
MROPE_SECTIONS = {"qwen2_5_vl": (16, 24, 24), "qwen3_vl": (24, 20, 20), "qwen3_5": (11, 11, 10)}


@dataclass(frozen=True)
class TextSide:
    # In layers with a cache of these kinds, an image's tokens see each other both ways.
    two_way: Sequence[CacheKind] = ()
    # Under M-RoPE, these are the sections, and whether their pairs take turns or follow each other.
    sections: Sequence[int] = ()
    interleaves_sections: bool = False
    # This is what Gemma 4's per-layer embeddings look up for an image's tokens.
    stand_in_token: int = 0

    @staticmethod
    def of(model_type: str, text: Config) -> "TextSide":
        if usual := MROPE_SECTIONS.get(model_type.removesuffix("_moe")):
            sections = rotary_section(text).indexes("mrope_section", usual)
            if len(sections) != 3:
                rotary_section(text).refuse("mrope_section", "a list of 3 numbers")
            return TextSide(sections=sections, interleaves_sections=model_type != "qwen2_5_vl")
        if model_type == "gemma3":
            return TextSide(two_way=(CacheKind.FULL, CacheKind.WINDOWED))
        if model_type.startswith("gemma4"):
            usual_way = "vision" if model_type == "gemma4_unified" else None
            is_two_way = text.values.get("use_bidirectional_attention", usual_way) == "vision"
            pad = text.count("pad_token_id", 0, minimum=0)
            return TextSide(two_way=(CacheKind.WINDOWED,) if is_two_way else (), stand_in_token=pad)
        return TextSide()

    def rewrite(self, graph: Graph) -> Graph:
        @cache
        def with_axes(rotary: Rotary) -> Rotary:
            return replace(rotary, axes=self._axes(rotary.width // 2))

        def rewrite(node: Node) -> Node:
            if isinstance(node, Rotate) and self.sections:
                return replace(node, rotary=with_axes(node.rotary))
            if isinstance(node, Attend) and node.cache.group.kind in self.two_way:
                return replace(node, scoring=replace(node.scoring, ahead=StepInput.AHEAD))
            return node

        return graph.map_nodes(rewrite)

    def _axes(self, pairs: int) -> tuple[int, ...]:
        if self.interleaves_sections:
            return tuple(pair % 3 if pair < 3 * self.sections[pair % 3] else TIME for pair in range(pairs))
        in_order = [axis for axis in (TIME, ROW, COLUMN) for _ in range(self.sections[axis])]
        return tuple((in_order + [TIME] * pairs)[:pairs])


def with_features(decoder: Decoder, width: int, deep_layers: int) -> Decoder:
    """A token's given row has its features for the embedding and for each deep layer, and then 0.

    A text token's is zeros and then 1, which leaves all of its bits as they are.
    """
    table = GivenRows((1 + deep_layers) * width + 1)

    def replace_embedding(ops: Ops, x: Value) -> Value:
        kept = ops.multiply(ops.look_up(table, table.width - 1, 1), x)
        return ops.add(kept, ops.look_up(table, 0, width))

    def add_features(index: int) -> Layer:
        return lambda ops, x: ops.add(x, ops.look_up(table, (1 + index) * width, width))

    sublayers = list(decoder.sublayers)
    for index in reversed(range(min(deep_layers, len(sublayers) // 2))):
        sublayers.insert(2 * (index + 1), add_features(index))
    return replace(decoder, start=in_turn(replace_embedding, decoder.start), sublayers=sublayers)
