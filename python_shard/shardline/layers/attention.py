"""The attention half of a block."""

from dataclasses import dataclass

from shardline.layers.linear import SplitInputs, SplitOutputs, Storage
from shardline.ops.interface import LayerCache, Ops, Rotary, Rows
from shardline.weights.checkpoint import Checkpoint, Part
from shardline.weights.plan import columns_of


@dataclass(frozen=True)
class AttentionShape:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float


class Attention:
    def __init__(
        self,
        checkpoint: Checkpoint,
        qkv: str | tuple[str, str, str],
        output: str,
        shape: AttentionShape,
        storage: Storage,
        rotary: Rotary | None = None,
    ) -> None:
        """`qkv` is three modules, or one whose outputs are all queries, then all keys, then all values."""
        self.heads = checkpoint.plan.heads(shape.heads, shape.kv_heads)
        dim = shape.head_dim
        sizes = (shape.heads * dim, shape.kv_heads * dim, shape.kv_heads * dim)
        ours = (self.heads.queries, self.heads.key_values, self.heads.key_values)
        if isinstance(qkv, str):
            parts = [Part(qkv, sum(sizes), columns_of(ours[i], dim, sum(sizes[:i]))) for i in range(3)]
        else:
            parts = [Part(qkv[i], sizes[i], columns_of(ours[i], dim)) for i in range(3)]
        self.qkv = SplitOutputs(checkpoint, parts, shape.hidden, storage)
        self.output = SplitInputs(
            checkpoint, output, sizes[0], columns_of(ours[0], dim), shape.hidden, storage
        )
        self.cache = LayerCache(len(self.heads.key_values), dim, dim)
        self.rotary, self.scale = rotary, shape.scale

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        q, k, v = self.qkv(ops, x)
        if self.rotary:
            q, k = ops.rotate(q, self.rotary), ops.rotate(k, self.rotary)
        return self.output(ops, ops.attend(q, k, v, self.cache, self.heads, self.scale))
