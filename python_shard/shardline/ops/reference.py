"""The ops in plain torch, on any device. This back end is the truth that the others are tested against."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from shardline.ops.collective import Collective
from shardline.ops.draw import draw
from shardline.ops.interface import (
    BLOCK_TOKENS,
    Activation,
    CacheGroup,
    LayerCache,
    Model,
    Rotary,
    StepInputs,
)
from shardline.ops.trace import Trace
from shardline.progress import PROGRESS
from shardline.weights.handles import Matrix, Vector, Weight
from shardline.weights.plan import HeadShare

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
# These two bound what an op holds beside its inputs and output.
WIDENED_WEIGHTS = 1 << 20
ATTENTION_SCORES = 1 << 23


class ReferenceBackend:
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype, collective: Collective) -> None:
        self.device, self.dtype, self.collective = device, dtype, collective
        # Most CPUs multiply 16-bit floats several times slower than 32-bit ones.
        self.compute_dtype = torch.float32 if device.type == "cpu" else dtype
        self.stored: dict[Weight, Tensor] = {}
        # cuDNN's attention builds a plan for each new length, and every decode step has one.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        for weight in weights:
            if isinstance(weight, Vector):
                self.stored[weight] = weight.load().to(self.device)
            else:
                matrix = torch.empty(weight.outputs, weight.inputs, dtype=self.dtype, device=self.device)
                for row, column, piece in weight.pieces(self.dtype):
                    matrix[row : row + piece.shape[0], column : column + piece.shape[1]] = piece
                self.stored[weight] = matrix
            advance(weight.bytes(self.dtype))

    def bind(self, model: Model, inputs: StepInputs, blocks: Mapping[CacheGroup, int]) -> "ReferenceRunner":
        return ReferenceRunner(self, model, inputs, blocks)

    def draw(self, logits: Tensor, settings: Tensor) -> list[int]:
        return draw(logits, settings)


class ReferenceRunner:
    """Runs the model eagerly, as its own `Ops`."""

    def __init__(
        self, backend: ReferenceBackend, model: Model, inputs: StepInputs, blocks: Mapping[CacheGroup, int]
    ) -> None:
        self._backend, self._model, self._inputs = backend, model, inputs
        self._device, self._stored = backend.device, backend.stored
        trace = Trace(model, backend.collective.plan.ranks)
        empty = partial(torch.empty, dtype=backend.dtype, device=self._device)
        self._caches = {
            cache: empty(blocks[cache.group] * BLOCK_TOKENS, cache.heads, cache.key_dim + cache.value_dim)
            for cache in trace.caches
        }
        self._tables = {
            rotary: rotary.table(inputs.capacity.positions).to(self._device) for rotary in trace.rotaries
        }

    def step(self, tokens: int, outputs: int) -> Tensor:
        inputs = self._inputs
        self._indexes = {
            "token": inputs.token_ids[:tokens, 0].to(self._device, torch.int64),
            "position": inputs.positions[:tokens, 0].to(self._device, torch.int64),
        }
        self._spans: list[list[int]] = []
        while tokens > 0:
            self._spans.append(inputs.spans[len(self._spans)].tolist())
            tokens -= self._spans[-1][2]
        # For each group and sequence, the cache row of every position so far.
        self._places = {
            group: [
                _places(table[slot], start + count).to(self._device) for slot, start, count in self._spans
            ]
            for group, table in inputs.tables.items()
        }
        # Copied now: a copy to a GPU waits for all the work before it.
        self._pick_rows(outputs)
        self._hidden = self._model.hidden(self)
        return self._logits()

    def more_logits(self, outputs: int) -> Tensor:
        self._pick_rows(outputs)
        return self._logits()

    def _pick_rows(self, outputs: int) -> None:
        self._picked = self._inputs.picked[:outputs, 0].to(self._device, torch.int64)

    def _logits(self) -> Tensor:
        logits: Tensor = self._model.logits(self, self._hidden) if len(self._picked) else torch.empty(0, 0)
        # NCCL's calls only queue their work, so this is where a rank really waits for the others.
        if self._device.type == "cuda" and self._backend.collective.plan.ranks > 1:
            with PROGRESS.waiting_for_ranks():
                torch.cuda.synchronize()
        return logits.float()

    def embed(self, table: Matrix, first: int, by: Literal["token", "position"]) -> Tensor:
        index = self._indexes[by] - first
        held = (index >= 0) & (index < table.outputs)
        return (self._stored[table][index * held] * held[:, None]).to(self._backend.compute_dtype)

    def linear(self, x: Tensor, matrix: Matrix, bias: Vector | None) -> Tensor:
        PROGRESS.count += 1
        weight = self._stored[matrix]
        if weight.dtype == x.dtype:
            y = functional.linear(x, weight)
        else:
            parts = weight.split(max(1, WIDENED_WEIGHTS // matrix.inputs))
            y = torch.cat([functional.linear(x, part.to(x.dtype)) for part in parts], dim=1)
        return y if bias is None else y.add_(self._stored[bias])

    def columns(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), dim=1)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        return functional.rms_norm(x.float(), [weight.size], self._stored[weight], epsilon).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor:
        normed = functional.layer_norm(
            x.float(), [weight.size], self._stored[weight], self._stored[bias], epsilon
        )
        return normed.to(x.dtype)

    def activate(self, x: Tensor, function: Activation, times: Tensor | None = None) -> Tensor:
        y = ACTIVATIONS[function](x)
        return y if times is None else y * times

    def rotate(self, x: Tensor, rotary: Rotary) -> Tensor:
        cos, sin = self._tables[rotary][self._indexes["position"], None].chunk(2, dim=2)
        low, high = x.reshape(len(x), -1, 2 * cos.shape[2]).chunk(2, dim=2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2).flatten(1).to(x.dtype)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, heads: HeadShare, scale: float
    ) -> Tensor:
        kept, count_of_heads = self._caches[cache], len(heads.queries)
        kv_head = (torch.arange(count_of_heads, device=self._device) + heads.skipped) // heads.group
        queries = q.reshape(len(q), count_of_heads, -1).transpose(0, 1)
        new = torch.cat([k.reshape(len(k), cache.heads, -1), v.reshape(len(v), cache.heads, -1)], dim=2)
        results, row = [], 0
        for (_, start, count), places in zip(self._spans, self._places[cache.group], strict=True):
            kept[places[start:]] = new[row : row + count].to(kept.dtype)
            seen = kept[places].to(q.dtype).transpose(0, 1)[kv_head]
            keys, values = seen[None, :, :, : cache.key_dim], seen[None, :, :, cache.key_dim :]
            positions = torch.arange(start + count, device=self._device)
            at_once = max(1, ATTENTION_SCORES // (count_of_heads * len(positions)))
            for first in range(0, count, at_once):
                PROGRESS.count += 1
                last = min(count, first + at_once)
                visible = positions <= positions[start + first : start + last, None]
                some = queries[None, :, row + first : row + last]
                results.append(
                    functional.scaled_dot_product_attention(some, keys, values, visible, scale=scale)[0]
                )
            row += count
        return torch.cat(results, dim=1).transpose(0, 1).flatten(1)

    def pick(self, x: Tensor) -> Tensor:
        return x[self._picked]

    def sum_shards(self, x: Tensor) -> Tensor:
        return self._backend.collective.sum(x)

    def gather_shards(self, x: Tensor, ours: range, width: int) -> Tensor:
        return self._backend.collective.gather(x, ours, width)


def _places(blocks: Tensor, length: int) -> Tensor:
    positions = torch.arange(length)
    return blocks[positions // BLOCK_TOKENS].long() * BLOCK_TOKENS + positions % BLOCK_TOKENS
