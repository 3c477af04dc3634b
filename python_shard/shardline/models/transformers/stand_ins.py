"""Made-up weights that take almost no memory, so that a model of any size can be rehearsed on a CPU."""

import zlib
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from shardline.graph.attributes import Scoring
from shardline.models.transformers.forward import Span
from shardline.models.transformers.proxies import Proxies, mix_one_by_one, pattern_of

# Any other parameter than a proxy's is held whole by every rank, in float32.
MAX_PLAIN_ELEMENTS = 1 << 26


class StandIns:
    """Each output of a matrix is a sum of two inputs, and an embedding is a sine wave."""

    def __init__(self, proxies: Proxies) -> None:
        self._proxies = proxies
        proxies.compute = self
        # These describe the current step.
        self.ids = torch.zeros(0)
        self.spans: Sequence[Span] = ()
        self._keys_and_values: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._picks = cache(_picks)
        parameter = cache(_parameter)
        for name, place, key, _ in proxies.others():
            # One that is too large stays without values, and is refused only if its module runs.
            if place[key].is_meta and place[key].numel() <= MAX_PLAIN_ELEMENTS:
                like = place[key]
                place[key] = parameter(pattern_of(name), like.shape).to(like.dtype)

    def multiply(self, name: str, x: Tensor) -> Tensor:
        return self._project(pattern_of(name), x, self._proxies.projections[name].outputs)

    def embed(self, name: str) -> Tensor:
        frequencies = torch.rand(self._proxies.tables[name].inputs, generator=_generator(name))
        return torch.outer(self.ids + 1.0, 3 * frequencies).sin()

    def mix(self, name: str, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts = self._proxies.experts[name]
        outputs = experts.inner * (1 + experts.module.has_gate)
        return mix_one_by_one(
            experts.module,
            x,
            # A few experts show as much as hundreds.
            chosen % 2,
            weights,
            lambda expert, rows: self._project("up", rows, outputs).roll(expert, 1),
            lambda expert, rows: self._project("down", rows, experts.hidden),
        )

    def attend(
        self, call: int, q: Tensor, k: Tensor, v: Tensor, window: int | None, scoring: Scoring
    ) -> Tensor:
        """Computes what the paged kernels would."""
        counts, parts = [span.tokens for span in self.spans], []
        for span, *own in zip(self.spans, *(x[0].split(counts, dim=1) for x in (q, k, v)), strict=True):
            queries, keys, values = own
            if span.start:
                earlier = self._keys_and_values[call, span.slot]
                keys, values = torch.cat([earlier[0], keys], dim=1), torch.cat([earlier[1], values], dim=1)
            self._keys_and_values[call, span.slot] = keys, values
            keys, values = (x.repeat_interleave(len(queries) // len(x), dim=0) for x in (keys, values))
            scores = queries @ keys.mT * scoring.scale  # [heads, tokens, positions]
            if scoring.cap:
                scores = scoring.cap * (scores / scoring.cap).tanh()
            positions = torch.arange(span.start + span.tokens)
            age = positions[span.start :, None] - positions
            hidden = (age < 0) | (age >= (window or len(positions)))
            parts.append(scores.masked_fill(hidden, -torch.inf).softmax(dim=-1) @ values)
        return torch.cat(parts, dim=1).transpose(0, 1)[None].contiguous()

    def _project(self, pattern: str, x: Tensor, outputs: int) -> Tensor:
        first, second = self._picks(pattern, x.shape[1], outputs)
        return 0.8 * x[:, first] - 0.5 * x[:, second]


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def _picks(pattern: str, inputs: int, outputs: int) -> Tensor:
    return torch.randint(inputs, (2, outputs), generator=_generator(pattern))


def _parameter(pattern: str, shape: torch.Size) -> Tensor:
    values = torch.randn(shape, generator=_generator(pattern))
    return 0.6 + 0.1 * values if len(shape) < 2 else values / shape[-1] ** 0.5
