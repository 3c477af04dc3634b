"""Two-way attention, for vision towers and encoders.

A sequence is computed in one step, so no layer reads an earlier step's keys. All layers therefore take turns
at the KV cache of one.
"""

from shardline.graph.attributes import Rotary, Scoring
from shardline.graph.cache import LayerCache
from shardline.graph.inputs import StepInput
from shardline.layers.attention import Attention, AttentionShape, Projections
from shardline.layers.linear import StoredAs
from shardline.weights.checkpoint import Checkpoint


class TwoWayAttentions:
    """Reads each layer's attention."""

    def __init__(
        self, checkpoint: Checkpoint, hidden: int, heads: int, has_bias: bool, rotary: Rotary | None = None
    ) -> None:
        self._checkpoint = checkpoint
        self._shape = AttentionShape(hidden, heads, heads, hidden // heads)
        self._stored_as = StoredAs(bias=has_bias)
        self._rotary = rotary
        self._cache: LayerCache | None = None

    def read(self, qkv: Projections, output: str, is_windowed: bool = False) -> Attention:
        scale = self._shape.head_dim**-0.5
        scoring = Scoring(scale, ahead=StepInput.AHEAD)
        if is_windowed:
            scoring = Scoring(scale, ahead=StepInput.WINDOW_AHEAD, behind=StepInput.WINDOW_BEHIND)
        attention = Attention(
            *(self._checkpoint, qkv, output, self._shape, self._stored_as),
            scoring=scoring,
            rotary=self._rotary,
            cache=self._cache,
        )
        self._cache = attention.cache
        return attention
