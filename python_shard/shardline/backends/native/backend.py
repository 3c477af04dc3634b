"""Turns a trace into native programs, and replays them."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from shardline.backends.native.eager import EagerRunner
from shardline.backends.native.fusion import fusions
from shardline.backends.native.library import Machine, Program
from shardline.backends.native.lowering import Lowering
from shardline.backends.native.store import Store
from shardline.backends.reference.sampler import DrawSettings
from shardline.distributed.collectives import Collective, SharedMemory
from shardline.graph.interface import CacheGroup, Model, StepInputs
from shardline.graph.trace import COLLECTIVES, Node, Trace, Value
from shardline.weights.handles import Weight

# Part of a step, given the step's numbers of tokens and of picked rows.
Segment = Callable[[int, int], None]


class NativeBackend:
    name = "native"

    def __init__(self, machine: Machine, dtype: torch.dtype, collective: Collective) -> None:
        self.machine = machine
        self.collective = collective
        self.storage = Store(machine, dtype)
        self._draw: Draw | None = None

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        self.storage.load(weights, advance)

    def bind(
        self, model: Model, inputs: StepInputs, blocks: Mapping[CacheGroup, int]
    ) -> "NativeRunner | EagerRunner":
        trace = Trace(model, self.collective.plan.ranks)
        lowering = Lowering(self.machine, self.storage, trace, inputs, blocks)
        if trace.replayable:
            return NativeRunner(trace, lowering, self.collective)
        return EagerRunner(model, lowering, self.collective)

    def draw(self, logits: Tensor, settings: DrawSettings) -> list[int]:
        if not (self._draw and (self._draw.logits is logits or self._draw.logits.is_set_to(logits))):
            self._draw = Draw(self.machine, logits)
        return self._draw.run(settings)


class Draw:
    """Recorded too, since step after step draws from the same buffer."""

    def __init__(self, machine: Machine, logits: Tensor) -> None:
        self.logits, self._program = logits, Program(machine)
        tokens = torch.empty(len(logits), 1, dtype=torch.int32)
        settings = torch.empty(len(logits), 6).double()
        self._program.push("sample", [tokens, logits, settings])
        self._tokens = tokens.numpy()[:, 0]
        self._settings = settings.numpy()

    def run(self, settings: DrawSettings) -> list[int]:
        self._settings[:] = settings
        self._program.run(len(self._tokens), 0)
        return list(self._tokens.tolist())


class NativeRunner:
    """Ops take their row counts when they run, so one recording serves every prefill and decode step."""

    def __init__(self, trace: Trace, lowering: Lowering, collective: Collective) -> None:
        self._trace = trace
        self._lowering = lowering
        self._collective = collective
        capacity = lowering.inputs.capacity
        self._buffers = [torch.zeros(shape.rows(capacity), shape.width) for shape in trace.buffers]
        self._fusions = fusions(trace, lowering.store.matrices)
        self.segments = self._compile(0)
        self._head_segments = self._compile(trace.head_start)
        # A step empties the CPU's caches, after which any call into torch takes some 50 microseconds.
        logits = self._tensor(trace.logits)
        self._logits = [logits[:rows] for rows in range(len(logits) + 1)]

    def step(self, tokens: int, outputs: int) -> Tensor:
        self._lowering.tables.refill(tokens)
        for segment in self.segments:
            segment(tokens, outputs)
        return self._logits[outputs]

    def more_logits(self, outputs: int) -> Tensor:
        for segment in self._head_segments:
            segment(0, outputs)
        return self._logits[outputs]

    def copy_state(self, source: int, target: int) -> None:
        self._lowering.copy_state(source, target)

    def _compile(self, first_node: int) -> list[Segment]:
        """One program, unless collectives that are not ours have to run in between."""
        program = Program(self._lowering.machine)
        segments: list[Segment] = [program.run]
        for index, node in list(enumerate(self._trace.nodes))[first_node:]:
            if index - 1 in self._fusions:
                continue
            fused = self._fusions.get(index)
            out = self._buffers[self._trace.buffer_of_node[index + bool(fused)]]
            if fused:
                x, matrix, bias = node.arguments
                operands = [self._tensor(each) for each in (x, fused.residual) if each]
                self._lowering.push_fused(
                    program, matrix, out, operands, bias, fused.finish, node.shape.picked
                )
            elif node.op in COLLECTIVES and not isinstance(self._collective, SharedMemory):
                program = Program(self._lowering.machine)
                segments += [self._collective_segment(node, out), program.run]
            else:
                given = [self._tensor(each) if isinstance(each, Value) else each for each in node.arguments]
                self._lowering.push(program, node.op, out, given, node.shape.picked)
        return segments

    def _collective_segment(self, node: Node, out: Tensor) -> Segment:
        collective = self._collective
        part = self._tensor(node.arguments[0])

        def run(tokens: int, outputs: int) -> None:
            rows = outputs if node.shape.picked else tokens
            if rows and node.op == "all_reduce":
                out[:rows] = collective.sum(part[:rows])
            elif rows:
                out[:rows] = collective.gather(part[:rows], node.arguments[1], node.shape.width)

        return run

    def _tensor(self, value: Value) -> Tensor:
        return self._buffers[self._trace.buffer_of_node[value.producer]].narrow(1, value.start, value.width)
