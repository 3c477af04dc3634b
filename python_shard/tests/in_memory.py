"""Weights and one-op models that need no checkpoint."""

from dataclasses import dataclass
from pathlib import Path

import torch

from shardline.ops.collective import Alone
from shardline.ops.interface import BLOCK_TOKENS, CacheGroup, Capacity, StepInputs
from shardline.ops.native.backend import NativeBackend
from shardline.ops.native.library import Machine
from shardline.ops.reference.backend import ReferenceBackend
from shardline.weights.handles import Matrix, Slice, Vector


@dataclass(frozen=True, eq=False)
class Stored:
    values: torch.Tensor
    name = "stored"
    path = Path("memory")

    def read(self, rows, columns):
        # Pieces of an odd height, so that they start in the middle of panels and pairs.
        for first in range(0, len(rows), 7):
            some = rows[first : first + 7]
            yield first, self.values[some.start : some.stop, columns.start : columns.stop]


class Weights:
    def __init__(self, seed=0):
        self.generator = torch.Generator().manual_seed(seed)
        self.all = []

    def matrix(self, outputs, inputs, transposed=False, scale=1.0):
        values = scale * torch.randn(outputs, inputs, generator=self.generator)
        whole = Slice(Stored(values.T if transposed else values), range(outputs), range(inputs), transposed)
        self.all.append(Matrix((whole,), outputs, inputs))
        return self.all[-1]

    def vector(self, size):
        values = torch.randn(1, size, generator=self.generator)
        self.all.append(Vector((Slice(Stored(values), range(1), range(size)),), size))
        return self.all[-1]


@dataclass
class Formula:
    """A model whose "logits" are whatever `hidden` computes."""

    hidden: object

    def logits(self, ops, hidden):
        return ops.pick(hidden)


def loaded(weights, isa=None, dtype=torch.float32, threads=2):
    """The native back end on this instruction set, or else the reference."""
    if isa:
        backend = NativeBackend(Machine(isa, threads), dtype, Alone())
    else:
        backend = ReferenceBackend(torch.device("cpu"), dtype, Alone())
    backend.load(weights.all, lambda count: None)
    return backend


def run_steps(backend, hidden, sequences, steps):
    """Each step gives each sequence some more of its tokens. Returns every sequence's rows."""
    longest, group = max(map(len, sequences)), CacheGroup()
    most_tokens = max(map(sum, steps))
    inputs = StepInputs(Capacity(most_tokens, max(most_tokens, len(sequences)), longest), [group])
    per_sequence = -(-longest // BLOCK_TOKENS)
    scattered = torch.randperm(len(sequences) * per_sequence, generator=torch.Generator().manual_seed(1))
    inputs.tables[group][: len(sequences)] = scattered.view(len(sequences), -1)
    runner = backend.bind(Formula(hidden), inputs, {group: len(scattered)})
    results = [[] for _ in sequences]
    for counts in steps:
        spans = [(slot, len(results[slot]), count) for slot, count in enumerate(counts) if count]
        places = [(slot, start + offset) for slot, start, count in spans for offset in range(count)]
        inputs.spans[: len(spans)] = torch.tensor(spans)
        inputs.token_ids[: len(places), 0] = torch.tensor([sequences[slot][at] for slot, at in places])
        inputs.positions[: len(places), 0] = torch.tensor([at for _, at in places])
        inputs.picked[: len(places), 0] = torch.arange(len(places))
        for (slot, _), row in zip(places, runner.step(len(places), len(places)).clone(), strict=True):
            results[slot].append(row)
    return [torch.stack(rows) if rows else None for rows in results]
