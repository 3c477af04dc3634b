"""Compares replayed steps of the whole model with the same steps launched one by one."""

from collections.abc import Callable, Mapping

import torch

from shardline.backends.triton.card import BLOCK_SIZE
from shardline.backends.triton.runner import TritonRunner
from shardline.backends.triton.self_test.errors import TOLERANCES, worst_error
from shardline.backends.triton.step_sizes import StepSizes
from shardline.graph.cache import CacheGroup
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity, StepInput

# Each span is a slot, a first position and a token count. A mixed step, and then a decode step, are padded.
STEPS = ([(0, 0, 1), (1, 0, 6)], [(0, 1, 1), (1, 6, 1)])
SIZES = StepSizes(decode=[3], mixed=[8], logits=[3])
CAPACITY = Capacity(tokens=8, sequences=3, positions=BLOCK_SIZE)

MakeRunner = Callable[[Capacity, Mapping[CacheGroup, int]], TritonRunner]


def replay_fault(make_runner: MakeRunner, graph: Graph, as_graphs: bool, repeats: int) -> str:
    """All ranks call this together, and make the same steps whatever they find."""
    runner = make_runner(CAPACITY, dict.fromkeys(graph.groups, CAPACITY.sequences))
    runner.recorded.record(SIZES, as_graphs)
    for table in runner.inputs.block_tables.values():
        table[:, 0] = torch.arange(CAPACITY.sequences)
    with runner.recorded.set_aside():
        expected = _logits_of_steps(runner)
    errors = [worst_error(_logits_of_steps(runner), expected) for _ in range(repeats)]
    if wrong := [error for error in errors if not error <= TOLERANCES[runner.store.dtype]]:
        return f"a replayed step is off by {wrong[0]:.2g} of an eager one"
    return ""


def _logits_of_steps(runner: TritonRunner) -> torch.Tensor:
    """The steps start at position 0, so they do not depend on what the cache held."""
    inputs, results = runner.inputs, []
    for spans in STEPS:
        positions = torch.tensor([start + at for _, start, count in spans for at in range(count)])
        tokens = len(positions)
        inputs.spans[: len(spans)] = torch.tensor(spans)
        inputs.named[StepInput.POSITIONS][:tokens, 0] = positions
        inputs.named[StepInput.TOKEN_IDS][:tokens, 0] = (positions * 7919 + tokens) % runner.graph.vocabulary
        inputs.named[StepInput.LOGITS_INDICES][:2, 0] = torch.tensor([0, tokens - 1])
        logits = runner.step(tokens, 2)
        # Made-up tokens may overflow float16, and then do so in both.
        results.append(logits.nan_to_num(0, 0, 0))
    return torch.cat(results)
