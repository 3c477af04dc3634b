"""The decoder-only transformer that every family fills in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardline.graph.inputs import StepInput
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.embedding import VocabParallelEmbedding
from shardline.layers.mlp import Mlp


def unchanged(ops: Ops, x: Value) -> Value:
    return x


def scaled(number: float) -> Layer:
    return unchanged if number == 1 else lambda ops, x: ops.scale(x, number)


def in_turn(*layers: Layer) -> Layer:
    return lambda ops, x: run_sublayers(layers, ops, x, x)


@dataclass(frozen=True)
class Residual:
    """A sublayer, which is half a decoder layer: `last(x + after(layer(before(x))))`.

    Under tensor parallelism `layer` gives only this rank's partial sum, so the all-reduce is here.
    """

    before: Layer
    layer: Layer
    after: Layer = unchanged
    last: Layer = unchanged

    def __call__(self, ops: Ops, x: Value) -> Value:
        result = ops.all_reduce(self.layer(ops, self.before(ops, x)))
        return self.last(ops, ops.add(x, self.after(ops, result)))


@dataclass(frozen=True)
class WithSideInput:
    """A sublayer that also takes the decoder's side input, as Gemma 4's per-layer embeddings do."""

    layer: Callable[[Ops, Value, Value], Value]


def run_sublayers(sublayers: Sequence[Layer | WithSideInput], ops: Ops, x: Value, side: Value) -> Value:
    for sublayer in sublayers:
        x = sublayer.layer(ops, x, side) if isinstance(sublayer, WithSideInput) else sublayer(ops, x)
    return x


@dataclass(frozen=True)
class MtpLayers:
    """A head for multi-token prediction (MTP). It shares the model's embedding and its head."""

    # This is the width of the hidden state that it takes from the model, and of the one that it gives.
    width: int
    # It takes the next token's embedding and the last hidden state, and gives the input of `rest`.
    join: Callable[[Ops, Value, Value], Value]
    # This is one decoder layer and any norm after it. It gives the hidden state for the next depth.
    rest: Layer
    # It comes between that state and the model's head.
    finish: Layer = unchanged


@dataclass(frozen=True)
class Decoder:
    tokens: VocabParallelEmbedding
    sublayers: Sequence[Layer | WithSideInput]
    # These come between the last sublayer and the head.
    finish: Sequence[Layer]
    head: VocabParallelEmbedding
    # This is the context length that the model was trained for. With learnt positions it is a hard limit.
    context: int
    positions: VocabParallelEmbedding | None = None
    # It is applied to each rank's partial sum of the tokens' embeddings, so it must be linear.
    embedded: Layer = unchanged
    # It is applied to the whole embeddings, and gives the first sublayer's input.
    start: Layer = unchanged
    logit_cap: float | None = None
    # It makes the side input from the embeddings.
    side: Layer = unchanged
    # It asks for the tensors of the checkpoint's head for multi-token prediction, if there is one.
    read_mtp: Callable[[], MtpLayers] | None = None
    # Whether that head starts from the streams of hyper-connections, as they are before `finish`.
    mtp_takes_streams: bool = False
    # Whether `hidden` gives the state that a draft starts from, for every token.
    gives_hidden: bool = False

    @property
    def vocabulary(self) -> int:
        return self.head.rows

    @property
    def context_is_fixed(self) -> bool:
        return self.positions is not None

    @property
    def _deferred_mlp(self) -> Residual | None:
        """No later token reads the last MLP's results, so it runs only on the rows that get logits."""
        last = self.sublayers[-1]
        if self.gives_hidden or not isinstance(last, Residual):
            return None
        return last if isinstance(last.layer, Mlp) else None

    @property
    def _finishes_every_token(self) -> bool:
        return self.gives_hidden and not self.mtp_takes_streams

    def embed(self, ops: Ops) -> Value:
        x = self.embedded(ops, self.tokens.look_up(ops))
        if self.positions:
            x = ops.add(x, self.positions.look_up(ops, StepInput.POSITIONS))
        return self.start(ops, ops.all_reduce(x))

    def hidden(self, ops: Ops) -> Value:
        x = self.embed(ops)  # [tokens, hidden]
        sublayers = self.sublayers[:-1] if self._deferred_mlp else self.sublayers
        x = run_sublayers(sublayers, ops, x, self.side(ops, x))
        return in_turn(*self.finish)(ops, x) if self._finishes_every_token else x

    def last_hidden(self, ops: Ops, hidden: Value) -> Value:
        """Gives what the head takes, `[logits rows, hidden]`."""
        x = ops.select_rows(hidden)
        if self._deferred_mlp:
            x = self._deferred_mlp(ops, x)
        return x if self._finishes_every_token else in_turn(*self.finish)(ops, x)

    def logits(self, ops: Ops, hidden: Value) -> Value:
        logits = self.head.score(ops, self.last_hidden(ops, hidden))  # [logits rows, vocabulary]
        if self.logit_cap:
            return ops.scale(ops.activate(ops.scale(logits, 1 / self.logit_cap), "tanh"), self.logit_cap)
        return logits
