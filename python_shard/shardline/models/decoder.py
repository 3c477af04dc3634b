"""The outline that the families fill in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardline.graph.interface import Ops, Rows
from shardline.layers import Layer
from shardline.layers.embedding import VocabParallelEmbedding
from shardline.layers.mlp import Mlp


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
        result = ops.all_reduce(self.layer(ops, self.before(ops, x)))
        return self.last(ops, ops.add(x, self.after(ops, result)))


@dataclass(frozen=True)
class Fed:
    """A layer that also takes the decoder's side input."""

    layer: Callable[[Ops, Rows, Rows], Rows]


def run_layers(layers: Sequence[Layer | Fed], ops: Ops, x: Rows, side: Rows) -> Rows:
    for layer in layers:
        x = layer.layer(ops, x, side) if isinstance(layer, Fed) else layer(ops, x)
    return x


@dataclass(frozen=True)
class Decoder:
    tokens: VocabParallelEmbedding
    layers: Sequence[Layer | Fed]
    # What comes between the last layer and the head.
    finish: Sequence[Layer]
    head: VocabParallelEmbedding
    # The length that the model was trained for. With learnt positions it is a hard limit.
    context: int
    positions: VocabParallelEmbedding | None = None
    # Applied to each rank's part of the tokens' embeddings, so it must be linear.
    embedded: Layer = unchanged
    logit_cap: float | None = None
    # Makes the side input from the embeddings.
    side: Layer = unchanged

    @property
    def vocabulary(self) -> int:
        return self.head.rows

    @property
    def context_is_fixed(self) -> bool:
        return self.positions is not None

    @property
    def _every_row(self) -> int:
        """How many layers all tokens need. A last MLP feeds only the head."""
        last = self.layers[-1]
        return len(self.layers) - (isinstance(last, Residual) and isinstance(last.layer, Mlp))

    def embed(self, ops: Ops) -> Rows:
        x = self.embedded(ops, self.tokens.look_up(ops, "token"))
        if self.positions:
            x = ops.add(x, self.positions.look_up(ops, "position"))
        return ops.all_reduce(x)

    def hidden(self, ops: Ops) -> Rows:
        x = self.embed(ops)
        return run_layers(self.layers[: self._every_row], ops, x, self.side(ops, x))

    def logits(self, ops: Ops, hidden: Rows) -> Rows:
        x = run_layers(self.layers[self._every_row :], ops, ops.pick(hidden), None)
        for layer in self.finish:
            x = layer(ops, x)
        logits = self.head.score(ops, x)
        if self.logit_cap:
            return ops.scale(ops.activate(ops.scale(logits, 1 / self.logit_cap), "tanh"), self.logit_cap)
        return logits
