"""A decoder with random weights, in any of the kinds of layer that have kernels of their own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from shardline.graph.attributes import Experts, Rotary, Routing, Scoring
from shardline.graph.cache import LayerCache, LayerState
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.attention import cache_group
from shardline.selftest.random_weights import Format, RandomWeights
from shardline.selftest.sizes import Sizes
from shardline.weights.sharding import ShardPlan

EPSILON = 1e-5
WINDOW = 128
TAPS = 4

# Takes `[tokens, hidden]`, and gives the same shape.
Sublayer = Callable[[Ops, Value], Value]


@dataclass(frozen=True)
class Design:
    format: Format = "dense"
    # `windowed` has attention sinks too.
    mixer: Literal["attention", "windowed", "mla", "deltanet"] = "attention"
    has_experts: bool = False
    cache_dtype: torch.dtype | None = None
    experts_on_cpu: bool = False


class RandomModel:
    def __init__(self, design: Design, sizes: Sizes, layers: int, dtype: torch.dtype) -> None:
        self._design = design
        self.experts_on_cpu = design.experts_on_cpu
        self._sizes = sizes
        self.weights = weights = RandomWeights(dtype)
        self._rotary = _rotary(sizes.head_dim // 2 if design.mixer == "mla" else sizes.head_dim)
        self.table = weights.matrix(sizes.vocabulary, sizes.hidden)
        self._norm = weights.ones(sizes.hidden)
        mixer = {"mla": self._mla, "deltanet": self._deltanet}.get(design.mixer, self._attention)
        feed_forward = self._experts if design.has_experts else self._mlp
        self._sublayers = [make() for _ in range(layers) for make in (mixer, feed_forward)]
        self._head = weights.matrix(sizes.vocabulary, sizes.hidden)

    def hidden(self, ops: Ops) -> Value:
        x = ops.scale(ops.embed(self.table, 0), self._sizes.hidden**0.5)
        for sublayer in self._sublayers:
            x = ops.add(x, sublayer(ops, ops.rms_norm(x, self._norm, EPSILON)))
        return x

    def logits(self, ops: Ops, hidden: Value) -> Value:
        return ops.linear(ops.rms_norm(ops.select_rows(hidden), self._norm, EPSILON), self._head, None)

    def _projections(
        self, widths: list[int], result_width: int
    ) -> tuple[Callable[[Ops, Value], list[Value]], Sublayer]:
        """Gives the matmul into a sublayer, which is cut into these widths, and the one out of it."""
        hidden, stored_as = self._sizes.hidden, self._design.format
        # A quantized matrix needs whole groups of inputs.
        output_format = stored_as if result_width % 128 == 0 else "dense"
        into = self.weights.matrix(sum(widths), hidden, stored_as)
        out_of = self.weights.matrix(hidden, result_width, output_format)
        return (
            lambda ops, x: list(ops.columns(ops.linear(x, into, None), widths)),
            lambda ops, x: ops.linear(x, out_of, None),
        )

    def _attention(self) -> Sublayer:
        sizes, is_windowed = self._sizes, self._design.mixer == "windowed"
        dim = sizes.head_dim
        into, out_of = self._projections([sizes.heads * dim, *[sizes.kv_heads * dim] * 2], sizes.heads * dim)
        group = cache_group(WINDOW if is_windowed else None)
        cache = LayerCache(sizes.kv_heads, dim, dim, group, dtype=self._design.cache_dtype)
        scoring = Scoring(dim**-0.5, sinks=self.weights.vector(sizes.heads) if is_windowed else None)
        heads = ShardPlan(0, 1).heads(sizes.heads, sizes.kv_heads)

        def attention(ops: Ops, x: Value) -> Value:
            q, k, v = into(ops, x)
            q, k = (ops.rotate(each, self._rotary, dim) for each in (q, k))
            return out_of(ops, ops.attend(q, k, v, cache, heads, scoring))

        return attention

    def _mla(self) -> Sublayer:
        """The proportions are DeepSeek's."""
        count, dim = self._sizes.heads, self._sizes.head_dim
        rank, rotary_dim = 4 * dim, dim // 2
        into, out_of = self._projections([count * (dim + rotary_dim), rank, rotary_dim], count * dim)
        keys, values = (
            self.weights.head_matrices(count, rank, dim),
            self.weights.head_matrices(count, dim, rank),
        )
        cache = LayerCache(1, rank + rotary_dim, rank, latent=True)
        heads = ShardPlan(0, 1).heads(count, 1)

        def mla(ops: Ops, x: Value) -> Value:
            q, latent, k = into(ops, x)
            q = ops.linear_by_head(ops.rotate(q, self._rotary, dim + rotary_dim, first=dim), keys)
            attended = ops.attend(
                q, ops.rotate(k, self._rotary, rotary_dim), latent, cache, heads, Scoring(rank**-0.5)
            )
            return out_of(ops, ops.linear_by_head(attended, values))

        return mla

    def _deltanet(self) -> Sublayer:
        """The proportions are Qwen3.5's."""
        count, dim = self._sizes.heads, self._sizes.head_dim
        width = 2 * count * dim
        into, out_of = self._projections([width, 2 * count], count * dim)
        taps, rates, offsets = (self.weights.vector(size) for size in (TAPS * width, count, count))
        latest, state = LayerState((TAPS - 1, width)), LayerState((count, dim, dim))
        heads = ShardPlan(0, 1).heads(count, count // 2)

        def deltanet(ops: Ops, x: Value) -> Value:
            qkv, gates = into(ops, x)
            return out_of(
                ops, ops.recur(ops.convolve(qkv, taps, latest), gates, rates, offsets, state, heads)
            )

        return deltanet

    def _mlp(self) -> Sublayer:
        into, out_of = self._projections([self._sizes.inner] * 2, self._sizes.inner)

        def mlp(ops: Ops, x: Value) -> Value:
            gate, up = into(ops, x)
            return out_of(ops, ops.activate(gate, "silu", up))

        return mlp

    def _experts(self) -> Sublayer:
        sizes, weights, stored_as = self._sizes, self.weights, self._design.format
        router = weights.matrix(sizes.experts, sizes.hidden, exact=True)
        ups = [weights.matrix(2 * sizes.expert_inner, sizes.hidden, stored_as) for _ in range(sizes.experts)]
        downs = [weights.matrix(sizes.hidden, sizes.expert_inner, stored_as) for _ in range(sizes.experts)]
        experts, routing = Experts(0, ups, downs, "silu"), Routing(sizes.chosen_experts, normalize=True)
        return lambda ops, x: ops.experts(x, ops.route(ops.linear(x, router, None), routing, None), experts)


def _rotary(width: int) -> Rotary:
    return Rotary(lambda _: 500_000.0 ** -(torch.arange(0, width, 2) / width))
