"""The outline that the families fill in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardline.layers.embedding import Table
from shardline.ops.interface import Ops, Rows

Layer = Callable[[Ops, Rows], Rows]


@dataclass(frozen=True)
class PreNormBlock:
    attention_norm: Layer
    attention: Layer
    mlp_norm: Layer
    mlp: Layer

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        x = ops.add(x, self.attention(ops, self.attention_norm(ops, x)))
        return ops.add(x, self.mlp(ops, self.mlp_norm(ops, x)))


@dataclass(frozen=True)
class Decoder:
    tokens: Table
    blocks: Sequence[Layer]
    norm: Layer
    head: Table
    # The length that the model was trained for. With learnt positions it is a hard limit.
    context: int
    positions: Table | None = None

    def hidden(self, ops: Ops) -> Rows:
        x = self.tokens.look_up(ops, "token")
        if self.positions:
            x = ops.add(x, self.positions.look_up(ops, "position"))
        x = ops.sum_shards(x)
        for block in self.blocks:
            x = block(ops, x)
        return x

    def logits(self, ops: Ops, hidden: Rows) -> Rows:
        return self.head.score(ops, self.norm(ops, ops.pick(hidden)))
