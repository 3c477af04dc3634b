"""The scales that a checkpoint stores for an FP8 KV cache, which bring keys and values into FP8's range."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.problems import Problem
from shardline.weights.checkpoint import Checkpoint
from shardline.weights.handles import Vector
from shardline.weights.sharding import HeadShare

# compressed-tensors, ModelOpt, vLLM's own name, the older shared scale, and AutoFP8.
NAMES = ("{}_scale", "{0}_proj.{0}_scale", "attn.{}_scale", "kv_scale", "{}_proj.output_scale")


@dataclass(frozen=True)
class CacheScales:
    """Factors for each local column. Keys and values are divided, and queries and results undo that."""

    queries: Vector
    keys: Vector
    values: Vector
    results: Vector


def find_cache_scales(
    checkpoint: Checkpoint, at: str, heads: HeadShare, kv_heads: int, head_dim: int
) -> CacheScales | None:
    """A scale is stored for the whole layer, or for each KV head."""
    keys, values = (checkpoint.first_of(*(f"{at}.{name.format(role)}" for name in NAMES)) for role in "kv")
    if checkpoint.cache_dtype != torch.float8_e4m3fn or not (checkpoint.has(keys) or checkpoint.has(values)):
        return None

    def factors(name: str, local: list[int], power: int) -> Vector:
        def spread(scales: Tensor) -> Tensor:
            if not scales.min() > 0:
                raise Problem("tensor", name, f"`{name}` is a KV cache's scale, and is not above 0")
            return scales.expand(kv_heads)[local].repeat_interleave(head_dim) ** power

        shape = checkpoint.tensor_index.shape(name)
        expected = shape if math.prod(shape) in (1, kv_heads) else ()
        return checkpoint.derived(name, expected, len(local) * head_dim, spread)

    of_queries, own = [head // heads.group for head in heads.queries], list(heads.key_values)
    return CacheScales(
        factors(keys, of_queries, 1),
        factors(keys, own, -1),
        factors(values, own, -1),
        factors(values, of_queries, 1),
    )
