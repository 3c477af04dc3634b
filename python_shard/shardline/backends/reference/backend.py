"""Runs a model eagerly, one torch call after another."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.reference import recurrent
from shardline.backends.reference.attention import ATTENTION_SCORES, attention, cached_as, places_of
from shardline.backends.reference.sampler import DrawSettings, draw
from shardline.distributed.collectives import Collective
from shardline.graph.interface import (
    BLOCK_TOKENS,
    RECURRENT,
    Activation,
    CacheGroup,
    Clamped,
    Experts,
    LayerCache,
    LayerState,
    Model,
    Rotary,
    Routing,
    Scoring,
    StepInputs,
)
from shardline.graph.positions import PositionTables, follows_length
from shardline.graph.trace import Trace
from shardline.progress import PROGRESS
from shardline.weights.handles import Matrix, Vector, Weight
from shardline.weights.sharding import HeadShare
from shardline.weights.storage import ArraySpec, Storage
from shardline.weights.torch_matrix import StoredMatrix, array_specs_of, fill, load

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


class ReferenceBackend:
    name = layout = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype, collective: Collective) -> None:
        self.device = device
        self.dtype = dtype
        self.collective = collective
        # Most CPUs multiply 16-bit floats several times slower than 32-bit ones.
        self.compute_dtype = torch.float32 if device.type == "cpu" else dtype
        self.vectors: dict[Vector, Tensor] = {}
        self.matrices: dict[Matrix, StoredMatrix] = {}
        # cuDNN's attention builds a plan for each new length, and every decode step has one.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        for weight in weights:
            if isinstance(weight, Vector):
                self.vectors[weight] = weight.load().to(self.device)
            else:
                specs = self.array_specs(weight)
                self.hold(weight, specs, [load(spec, self.device) for spec in specs])
            advance(weight.bytes(self.dtype))

    @property
    def storage(self) -> Storage:
        return self

    def array_specs(self, matrix: Matrix) -> list[ArraySpec]:
        return array_specs_of(matrix, self.dtype)

    def fill(self, spec: ArraySpec, place: Tensor) -> None:
        fill(spec, place)

    def hold(self, matrix: Matrix, specs: Sequence[ArraySpec], places: Sequence[Tensor]) -> None:
        self.matrices[matrix] = StoredMatrix(specs, places)

    def drop(self, matrix: Matrix) -> None:
        del self.matrices[matrix]

    def bind(self, model: Model, inputs: StepInputs, blocks: Mapping[CacheGroup, int]) -> "ReferenceRunner":
        return ReferenceRunner(self, model, inputs, blocks)

    def draw(self, logits: Tensor, settings: DrawSettings) -> list[int]:
        return draw(logits, settings)


class ReferenceRunner:
    """Runs the model eagerly, as its own `Ops`."""

    def __init__(
        self, backend: ReferenceBackend, model: Model, inputs: StepInputs, blocks: Mapping[CacheGroup, int]
    ) -> None:
        self._backend = backend
        self._model = model
        self._inputs = inputs
        self._device = backend.device
        self._vectors = backend.vectors
        self._matrices = backend.matrices
        trace = Trace(model, backend.collective.plan.ranks)
        empty = partial(torch.empty, device=self._device)
        self.caches = {
            cache: empty(
                blocks[cache.group] * BLOCK_TOKENS,
                cache.heads,
                cache.width,
                dtype=cache.kept_as(backend.dtype),
            )
            for cache in trace.caches
        }
        self.states = {state: empty(blocks[state.group], *state.shape) for state in trace.states}
        self.tables = PositionTables(trace.position_tables, inputs, self._device)

    def step(self, tokens: int, outputs: int) -> Tensor:
        self.read_inputs(tokens, outputs)
        self._hidden = self._model.hidden(self)
        return self._logits()

    def read_inputs(self, tokens: int, outputs: int) -> None:
        inputs = self._inputs
        self.indexes = {
            "token": inputs.token_ids[:tokens, 0].to(self._device, torch.int64),
            "position": inputs.positions[:tokens, 0].to(self._device, torch.int64),
        }
        self.tables.refill(tokens)
        self._spans: list[list[int]] = []
        while tokens > 0:
            self._spans.append(inputs.spans[len(self._spans)].tolist())
            tokens -= self._spans[-1][2]
        # For each group and sequence, the cache row of every position so far.
        self._places = {
            group: [
                places_of(table[slot], start + count).to(self._device) for slot, start, count in self._spans
            ]
            for group, table in inputs.tables.items()
            if group != RECURRENT
        }
        # Copied now: a copy to a GPU waits for all the work before it.
        self.pick_rows(outputs)

    def more_logits(self, outputs: int) -> Tensor:
        self.pick_rows(outputs)
        return self._logits()

    def copy_state(self, source: int, target: int) -> None:
        for states in self.states.values():
            states[target] = states[source]

    def pick_rows(self, outputs: int) -> None:
        self._picked = self._inputs.picked[:outputs, 0].to(self._device, torch.int64)

    def _logits(self) -> Tensor:
        logits: Tensor = self._model.logits(self, self._hidden) if len(self._picked) else torch.empty(0, 0)
        # NCCL's calls only queue their work, so this is where a rank really waits for the others.
        if self._device.type == "cuda" and self._backend.collective.plan.ranks > 1:
            with PROGRESS.waiting_for_ranks():
                torch.cuda.synchronize()
        return logits.float()

    def embed(self, table: Matrix, first: int, by: Literal["token", "position"]) -> Tensor:
        index = self.indexes[by] - first
        held = (index >= 0) & (index < table.outputs)
        return (self._matrices[table].rows(index * held) * held[:, None]).to(self._backend.compute_dtype)

    def linear(self, x: Tensor, matrix: Matrix, bias: Vector | None) -> Tensor:
        y = self._matrices[matrix].multiply(x.float() if matrix.exact else x)
        return y if bias is None else y.add_(self._vectors[bias])

    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        heads = x.reshape(len(x), matrix.heads, -1)
        matmuls = self._matrices[matrix].multiply_by_head(heads[:, :, : matrix.inputs])
        return torch.cat([matmuls, heads[:, :, matrix.inputs :]], dim=2).flatten(1)

    def columns(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), dim=1)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def scale(self, x: Tensor, number: float, factors: Vector | None = None) -> Tensor:
        return x * number if factors is None else (x * number * self._vectors[factors]).to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        heads = x.float().reshape(len(x), -1, weight.size)
        return (
            functional.rms_norm(heads, [weight.size], self._vectors[weight], epsilon).flatten(1).to(x.dtype)
        )

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor:
        normed = functional.layer_norm(
            x.float(), [weight.size], self._vectors[weight], self._vectors[bias], epsilon
        )
        return normed.to(x.dtype)

    def activate(self, x: Tensor, function: Activation, times: Tensor | None = None) -> Tensor:
        if isinstance(function, Clamped):
            assert times is not None
            x = x.clamp(max=function.limit)
            times = times.clamp(-function.limit, function.limit)
            return x * (function.slope * x).sigmoid() * (times + 1)
        y = ACTIVATIONS[function](x)
        return y if times is None else (y * times).to(times.dtype)

    def rotate(self, x: Tensor, rotary: Rotary, head_dim: int, first: int = 0) -> Tensor:
        rows = slice(len(x)) if follows_length(rotary) else self.indexes["position"]
        cos, sin = self.tables[rotary][rows, None].chunk(2, dim=2)
        heads = x.reshape(len(x), -1, head_dim).clone()
        turned = heads[:, :, first : first + 2 * cos.shape[2]]
        low, high = (turned[:, :, ::2], turned[:, :, 1::2]) if rotary.adjacent else turned.chunk(2, dim=2)
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin
        return heads.flatten(1)

    def attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: LayerCache,
        heads: HeadShare,
        scoring: Scoring,
    ) -> Tensor:
        kept = self.caches[cache]
        count_of_heads = len(heads.queries)
        window = cache.group.window
        kv_head = (torch.arange(count_of_heads, device=self._device) + heads.skipped) // heads.group
        queries = q.reshape(len(q), count_of_heads, -1).transpose(0, 1)
        if k is not None and v is not None:
            new = [each.reshape(len(q), cache.heads, -1) for each in ((v, k) if cache.latent else (k, v))]
            written = [
                own[start:] for (_, start, _), own in zip(self._spans, self._places[cache.group], strict=True)
            ]
            kept[torch.cat(written)] = cached_as(torch.cat(new, dim=2), kept.dtype)
        sinks = self._vectors[scoring.sinks] if scoring.sinks else None
        results, row = [], 0
        for (_, start, count), places in zip(self._spans, self._places[cache.group], strict=True):
            oldest = max(0, start + 1 - window) if window else 0
            seen = kept[places[oldest:]].to(q.dtype).transpose(0, 1)
            seen = seen.expand(count_of_heads, -1, -1) if cache.heads == 1 else seen[kv_head]
            keys = seen[:, :, : cache.key_dim]
            values = seen[:, :, : cache.value_dim] if cache.latent else seen[:, :, cache.key_dim :]
            positions = torch.arange(oldest, start + count, device=self._device)
            bias = self.tables[scoring.alibi][:, None, oldest : start + count] if scoring.alibi else None
            at_once = max(1, ATTENTION_SCORES // (count_of_heads * len(positions)))
            for first in range(0, count, at_once):
                PROGRESS.count += 1
                last = min(count, first + at_once)
                age = positions[start - oldest + first : start - oldest + last, None] - positions
                visible = (age >= 0) & (age < window) if window else age >= 0
                some = queries[:, row + first : row + last]
                results.append(attention(some, keys, values, visible, bias, sinks, scoring))
            row += count
        return torch.cat(results, dim=1).transpose(0, 1).flatten(1)

    def convolve(self, x: Tensor, taps: Vector, state: LayerState) -> Tensor:
        parts = [recurrent.convolve(x[rows], own, self._vectors[taps]) for rows, own in self._states(state)]
        return torch.cat(parts).to(x.dtype)

    def recur(
        self, qkv: Tensor, gates: Tensor, rates: Vector, offsets: Vector, state: LayerState, heads: HeadShare
    ) -> Tensor:
        learnt = (self._vectors[rates], self._vectors[offsets])
        parts = [
            recurrent.recur(qkv[rows], gates[rows], own, *learnt, heads) for rows, own in self._states(state)
        ]
        return torch.cat(parts).to(qkv.dtype)

    def _states(self, state: LayerState) -> Iterator[tuple[slice, Tensor]]:
        """Each sequence's rows, and its state before them."""
        row = 0
        for slot, start, count in self._spans:
            own = self.states[state][int(self._inputs.tables[RECURRENT][slot, 0])]
            yield slice(row, row + count), own if start else own.zero_()
            row += count

    def route(self, logits: Tensor, routing: Routing, bias: Vector | None) -> Tensor:
        scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)
        merits = (scores if bias is None else scores + self._vectors[bias]).view(
            len(scores), routing.groups, -1
        )
        dropped = (
            merits.topk(routing.ranked_by).values.sum(2).argsort(1, True)[:, routing.groups_kept :, None]
        )
        merits = merits.scatter(1, dropped.expand(-1, -1, merits.shape[2]), -torch.inf)
        chosen = merits.flatten(1).topk(routing.chosen).indices
        weights = scores.gather(1, chosen)
        if routing.normalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        if routing.factors:
            weights *= self._vectors[routing.factors][chosen]
        return torch.cat([chosen, weights * routing.factor], dim=1)

    def experts(self, x: Tensor, routes: Tensor, experts: Experts) -> Tensor:
        chosen, weights = routes.chunk(2, dim=1)
        total = torch.zeros_like(x, dtype=torch.float32)
        for number in chosen.long().unique().tolist():
            if 0 <= (place := number - experts.first) < len(experts.downs):
                rows, ranks = (chosen == number).nonzero(as_tuple=True)
                ups, down = experts.gates_and_ups[place], experts.downs[place]
                gate, up = self.linear(x[rows], ups, experts.biases.get(ups)).chunk(2, dim=1)
                inner = self.activate(gate, experts.activation, up)
                result = self.linear(inner, down, experts.biases.get(down))
                total[rows] += result * weights[rows, ranks, None]
        return total.to(x.dtype)

    def pick(self, x: Tensor) -> Tensor:
        return x[self._picked]

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._backend.collective.sum(x)

    def all_gather(self, x: Tensor, local: range, width: int) -> Tensor:
        return self._backend.collective.gather(x, local, width)

    def from_torch(self, x: Tensor, picked: bool) -> Tensor:
        return x

    def to_torch(self, x: Tensor | Vector | Literal["token", "position"]) -> Tensor:
        if isinstance(x, Vector):
            return self._vectors[x].to(self._backend.compute_dtype)
        return self.indexes[x] if isinstance(x, str) else x
