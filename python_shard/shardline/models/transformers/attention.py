"""Our paged attention, behind transformers' attention interface."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from shardline.graph.attributes import Scoring
from shardline.graph.cache import LayerCache
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.attention import cache_group
from shardline.weights.checkpoint import Checkpoint

IMPLEMENTATION = "shardline"
UNSUPPORTED_OPTIONS = {"s_aux": "attention sinks", "position_bias": "a position bias", "alibi": "ALiBi"}


@dataclass(frozen=True)
class Mask:
    """What a model gets in place of a mask. Code that computes with it fails, as it should."""

    window: int | None


class PagedAttention:
    """All of one model's attention. The nth call of a step uses the nth cache."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._plan = checkpoint.plan
        self._dtype = checkpoint.cache_dtype
        self._caches: list[LayerCache] = []

    def __call__(
        self, ops: Ops, call: int, q: Tensor, k: Tensor, v: Tensor, window: int | None, scoring: Scoring
    ) -> Tensor:
        """Takes `[1, heads, tokens, dim]`, and gives `[1, tokens, heads, dim]`."""
        heads = self._plan.heads(q.shape[1], k.shape[1])
        value_dim = v.shape[3]
        if call == len(self._caches):
            self._caches.append(
                LayerCache(
                    len(heads.key_values), k.shape[3], value_dim, cache_group(window), dtype=self._dtype
                )
            )
        cache = self._caches[call]

        def local(whole: Tensor, some: range) -> Value:
            """Gives these heads as `[tokens, heads * dim]`."""
            return ops.from_torch(whole[0, some.start : some.stop].transpose(0, 1).flatten(1))

        qkv = local(q, heads.queries), local(k, heads.key_values), local(v, heads.key_values)
        attended = ops.to_torch(ops.attend(*qkv, cache, heads, scoring))
        # The other ranks' heads are zeros here, so the all-reduce joins them.
        others = (heads.queries.start * value_dim, (q.shape[1] - heads.queries.stop) * value_dim)
        whole = ops.all_reduce(ops.from_torch(torch.nn.functional.pad(attended, others)))
        return ops.to_torch(whole).reshape(1, -1, q.shape[1], value_dim)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    for option, feature in UNSUPPORTED_OPTIONS.items():
        if options.get(option) is not None:
            raise NotImplementedError(f"its attention has {feature}")
    if not isinstance(attention_mask, Mask | None) or not getattr(module, "is_causal", True):
        raise NotImplementedError("its attention has a mask of its own")
    window = attention_mask.window if attention_mask else options.get("sliding_window")
    scoring = Scoring(options.get("scaling") or query.shape[3] ** -0.5, options.get("softcap") or 0.0)
    return module.shardline_attend(query, key, value, window, scoring), None


def _mask(local_size: int | None = None, use_vmap: bool = False, **_: object) -> Mask:
    # Only a model's own additions to a mask need `vmap`.
    if use_vmap:
        raise NotImplementedError("its attention has a mask of its own")
    return Mask(local_size)


transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
