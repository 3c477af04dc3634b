"""Chooses each op's kernel, and how steps are replayed, by trying the candidates on this card and model.

All ranks come to the same choices, since they share their faults and timings.
"""

import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from shardline.backends.triton.candidates import (
    LADDER,
    OUTSIDE,
    PLAIN_TORCH,
    SAMPLING,
    SERIAL,
    Candidate,
    KernelChoice,
    deciding_op,
    ops_of,
)
from shardline.backends.triton.outside.base import OutsideKernels
from shardline.backends.triton.outside.symmetric_memory import OneShotAllReduce
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.runner import TritonRunner
from shardline.backends.triton.self_test.all_reduce import all_reduce_fault, all_reduce_seconds
from shardline.backends.triton.self_test.ops import OpTest, with_stubs
from shardline.backends.triton.self_test.replay import replay_fault
from shardline.backends.triton.self_test.sampling import sampling_fault
from shardline.backends.triton.store import Store
from shardline.backends.triton.trials import Trials, trial_name
from shardline.backends.triton.verdicts import Verdict
from shardline.distributed.collectives import Collective, Distributed
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.problems import Problem

# Replaying and the all-reduce are tried under these names, as if they were ops.
REPLAY, ALL_REDUCE = "replay", "all_reduce"
# An outside kernel must take at most this share of the time, so that noise does not decide.
FASTER = 0.97


class Replay(NamedTuple):
    """A way to replay recorded steps."""

    name: str
    description: str
    as_graphs: bool
    dependent_launch: bool


CUDA_GRAPHS = Replay("cuda-graphs", "CUDA graphs", as_graphs=True, dependent_launch=True)
SERIAL_GRAPHS = Replay(
    "serial-graphs", "CUDA graphs without dependent launch", as_graphs=True, dependent_launch=False
)
LAUNCH_LISTS = Replay("launch-lists", "lists of bound launches", as_graphs=False, dependent_launch=False)


class Selection:
    def __init__(
        self,
        queue: Queue,
        store: Store,
        collective: Collective,
        graph: Graph,
        capacity: Capacity,
        trials: Trials,
        is_named: bool,
        repeats: int,
    ) -> None:
        """If `--kernels` has named this back end, only our own kernels are candidates."""
        self._queue = queue
        self._store = store
        self._collective = collective
        self._graph = graph
        self._capacity = capacity
        self._trials = trials
        self._is_named = is_named
        self._repeats = repeats
        self.choice = KernelChoice()

    def choose_kernels(self) -> None:
        self._step_down_until_right()
        if self._is_named:
            return
        if self._capacity.tokens > self._queue.card.max_graph_tokens:
            for kernels in OUTSIDE:
                self._try_outside_kernels(kernels)
        self._try_one_shot_all_reduce()

    def choose_replay(self, may_capture: bool) -> Replay | None:
        """Gives the first way that is right, or else none. One that raises ends the shard.

        A failed capture can leave torch's allocator, and the other ranks, in the middle of it.
        """
        ways = [LAUNCH_LISTS]
        if may_capture:
            ways = [CUDA_GRAPHS, SERIAL_GRAPHS, *ways] if self._queue.card.overlaps else [CUDA_GRAPHS, *ways]
        for way, following in zip(ways, [*ways[1:], None], strict=True):
            trial = trial_name(REPLAY, way.name)
            if not (fault := self._trials.agree_on(self._trials.known_fault(trial))):
                make_runner = partial(
                    TritonRunner, queue_for_replay(self._queue, way), *self._runner_arguments(self.choice)
                )
                with self._trials.running(trial):
                    found = replay_fault(make_runner, self._graph, way.as_graphs, self._repeats)
                if not (fault := self._trials.agree_on(found)):
                    return way
                self._trials.verdicts.keep(trial, Verdict("failed", fault))
            instead = (
                f"are replayed as {following.description}"
                if following
                else "run eagerly, which is much slower"
            )
            self._trials.warn(
                f"Replaying steps as {way.description} failed its self-test: {fault}. They {instead}"
            )
        return None

    def _runner_arguments(self, choice: KernelChoice) -> tuple[Store, Collective, KernelChoice, Graph]:
        return self._store, self._collective, choice, self._graph

    def _op_test(self, choice: KernelChoice) -> OpTest:
        make_runner = partial(TritonRunner, self._queue, *self._runner_arguments(choice))
        return OpTest.with_own_runner(
            make_runner, self._graph, self._capacity, self._queue.card, self._repeats
        )

    def _trial_of(self, op: str) -> str:
        return trial_name(op, self.choice.of(op).name)

    def _step_down_until_right(self) -> None:
        """Stepping down undoes an op's fusions, which brings in other kernels. So this goes in rounds."""
        trials, ops = self._trials, [*ops_of(self._graph), SAMPLING]
        passed: set[Hashable] = set()
        while True:
            faults = trials.agree(ops, {op: trials.known_fault(self._trial_of(op)) for op in ops})
            if not faults:
                faults = trials.agree(ops, self._find_faults(passed))
                for op, fault in faults.items():
                    trials.verdicts.keep(self._trial_of(op), Verdict("failed", fault))
            if not faults:
                return
            for op, fault in faults.items():
                self._step_down(op, fault)

    def _find_faults(self, passed: set[Hashable]) -> dict[str, str]:
        """Tests whatever is not among the `passed`, and adds to them."""
        test = self._op_test(self.choice)
        faults: dict[str, str] = {}
        with with_stubs(test.runner) as nodes:
            sampler_queue = self.choice.of(SAMPLING).queue(self._queue)
            cases: dict[Hashable, tuple[str, Callable[[], str]]] = {
                SAMPLING: (SAMPLING, partial(sampling_fault, sampler_queue, self._graph.vocabulary))
            }
            cases |= {
                case: (deciding_op(node), partial(test.fault_of, node))
                for case, node in test.distinct(nodes).items()
            }
            for case, (op, run) in cases.items():
                trial = self._trial_of(op)
                if op in faults or (case, trial) in passed or self.choice.of(op) is PLAIN_TORCH:
                    continue
                if fault := self._trials.fault_of(trial, run):
                    faults[op] = fault
                else:
                    passed.add((case, trial))
        return faults

    def _step_down(self, op: str, fault: str) -> None:
        failed = self.choice.of(op)
        lower = LADDER[LADDER.index(failed) + 1 :]
        differing = (each for each in lower if each is not SERIAL or self._queue.card.overlaps)
        replacement = next(each for each in differing if each.ops is None or op in each.ops)
        failure = f"Triton kernel for `{op}`{failed.manner} failed its self-test: {fault}"
        if replacement is not PLAIN_TORCH:
            self._trials.warn(f"The {failure}. It now runs{replacement.manner}")
        elif self._is_named:
            hint = "`--kernels auto` replaces such a kernel with plain torch"
            raise Problem("kernels", "--kernels", f"the {failure}", hint)
        else:
            self._trials.warn(f"The {failure}. Plain torch takes its place, which is much slower")
        self.choice.by_op[op] = replacement

    def _try_outside_kernels(self, kernels: type[OutsideKernels]) -> None:
        op = kernels.op
        hidden = self._graph.entry_points["hidden"].nodes
        can_serve = kernels.is_available(self._queue.card) and any(
            kernels.serves(each, self._store) for each in hidden
        )
        if self._trials.agree_on("" if can_serve else "no") or self.choice.has_stepped_down(op):
            return
        with_them = replace(
            self.choice, by_op=self.choice.by_op | {op: Candidate(kernels.name, kernels=kernels)}
        )

        def served(test: OpTest) -> list[Hashable]:
            return [
                case for case, node in test.distinct_hidden().items() if kernels.serves(node, self._store)
            ]

        def fault() -> str:
            test = self._op_test(with_them)
            return self._trials.fault_of(
                trial_name(op, kernels.name), partial(test.fault_in_large_step, served(test))
            )

        def seconds(choice: KernelChoice) -> float:
            test = self._op_test(choice)
            return test.seconds_in_large_step(served(test))

        if self._wins(op, kernels.name, fault, partial(seconds, with_them), partial(seconds, self.choice)):
            self.choice = with_them

    def _try_one_shot_all_reduce(self) -> None:
        queue, collective, dtype = self._queue, self._collective, self._store.dtype
        is_available = OneShotAllReduce.is_available(queue.card, collective, queue.device)
        if self._trials.agree_on("" if is_available else "no"):
            return
        assert isinstance(collective, Distributed)
        trial = trial_name(ALL_REDUCE, OneShotAllReduce.name)
        made: list[OneShotAllReduce] = []

        def make() -> str:
            made.append(OneShotAllReduce(queue.device, dtype))
            return ""

        def fault() -> str:
            if unmade := self._trials.agree_on(self._trials.fault_of(trial, make)):
                return unmade
            with self._trials.running(trial):
                return all_reduce_fault(made[0], queue, collective, dtype)

        def over_nccl(queue: Queue, x: torch.Tensor) -> None:
            queue.call(collective.all_reduce_in_place, x)

        def theirs() -> float:
            return all_reduce_seconds(made[0], queue, dtype)

        ours = partial(all_reduce_seconds, over_nccl, queue, dtype)
        if self._wins(ALL_REDUCE, OneShotAllReduce.name, fault, theirs, ours):
            self.choice.small_all_reduce = made[0]

    def _wins(
        self,
        op: str,
        name: str,
        find_fault: Callable[[], str],
        theirs: Callable[[], float],
        ours: Callable[[], float],
    ) -> bool:
        """Says whether an outside candidate is right, and faster than what is chosen so far.

        It is checked at every start, and timed only once, so that a restart chooses as the first start did.
        """
        trials, trial = self._trials, trial_name(op, name)
        known = trials.verdicts.of(trial)
        is_ruled_out, is_untimed = trials.sum_over_ranks(
            [bool(known and known.outcome != "faster"), known is None]
        )
        if is_ruled_out:
            return False
        if fault := trials.agree_on(find_fault()):
            verdict = Verdict("failed", fault)
        elif not is_untimed:
            return True
        else:
            with trials.running(trial):
                times = [theirs(), ours()]
            their_time, our_time = trials.sum_over_ranks(times)
            share = their_time / max(our_time, time.get_clock_info("perf_counter").resolution)
            verdict = Verdict("faster" if share <= FASTER else "slower", f"it takes {share:.0%} of the time")
        trials.verdicts.keep(trial, verdict)
        wins = verdict.outcome == "faster"
        trials.log(f"`{name}` is {'used' if wins else 'not used'} for `{op}`: {verdict.reason}")
        return wins


def queue_for_replay(queue: Queue, replay: Replay | None) -> Queue:
    if replay is None or replay.dependent_launch:
        return queue
    return queue.with_card(replace(queue.card, dependent_launch=False))
