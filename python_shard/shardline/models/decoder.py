"""The outline that the families fill in."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardline.layers import Layer
from shardline.layers.embedding import Table
from shardline.ops.interface import Ops, Rows


def unchanged(ops: Ops, x: Rows) -> Rows:
    return x


@dataclass(frozen=True)
class Residual:
    """Half a block: `last(x + after(layer(before(x))))`, with the ranks' parts of the layer summed."""

    before: Layer
    layer: Layer
    after: Layer = unchanged
    last: Layer = unchanged

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        result = ops.sum_shards(self.layer(ops, self.before(ops, x)))
        return self.last(ops, ops.add(x, self.after(ops, result)))


@dataclass(frozen=True)
class Decoder:
    tokens: Table
    layers: Sequence[Layer]
    # What comes between the last layer and the head.
    finish: Sequence[Layer]
    head: Table
    # The length that the model was trained for. With learnt positions it is a hard limit.
    context: int
    positions: Table | None = None
    # Applied to each rank's part of the tokens' embeddings, so it must be linear.
    embedded: Layer = unchanged
    logit_cap: float | None = None

    @property
    def vocabulary(self) -> int:
        return self.head.rows

    @property
    def context_is_fixed(self) -> bool:
        return self.positions is not None

    def embed(self, ops: Ops) -> Rows:
        x = self.embedded(ops, self.tokens.look_up(ops, "token"))
        if self.positions:
            x = ops.add(x, self.positions.look_up(ops, "position"))
        return ops.sum_shards(x)

    def hidden(self, ops: Ops) -> Rows:
        x = self.embed(ops)
        for layer in self.layers:
            x = layer(ops, x)
        return x

    def logits(self, ops: Ops, hidden: Rows) -> Rows:
        x = ops.pick(hidden)
        for layer in self.finish:
            x = layer(ops, x)
        logits = self.head.score(ops, x)
        if self.logit_cap:
            return ops.scale(ops.activate(ops.scale(logits, 1 / self.logit_cap), "tanh"), self.logit_cap)
        return logits
