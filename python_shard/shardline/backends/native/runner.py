"""Runs steps. A graph is compiled to programs over fixed buffers, and an eager model runs op by op."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from shardline.backends.host_sampler import HostSampler
from shardline.backends.native.fusion import AllReduceWithResidual
from shardline.backends.native.library import Program
from shardline.backends.native.lowering import Lowering
from shardline.backends.native.sampler import SamplingKernel
from shardline.backends.shared_memory import SharedMemory
from shardline.distributed.collectives import Collective
from shardline.graph.cache import CacheSpec
from shardline.graph.execution import HostNode, Interpreter, Tensors, run_node
from shardline.graph.graph import Graph
from shardline.graph.inputs import Rows, StepInput
from shardline.graph.liveness import Liveness
from shardline.graph.nodes import AllGather, AllReduce, Node
from shardline.graph.segments import split
from shardline.weights.handles import Vector

# Runs part of a step, given the step's numbers of tokens and of logits rows.
Stage = Callable[[int, int], None]


class EagerKernels:
    """Computes a node as a program of its own, into a new tensor."""

    def __init__(self, lowering: Lowering, collective: Collective) -> None:
        self._lowering = lowering
        self._collective = collective
        # How many rows of each kind the current step has.
        self.row_counts = dict.fromkeys(Rows, 0)

    def compute(self, node: Node, tensors: Tensors) -> Tensor:
        if isinstance(node, AllReduce):
            return self._collective.all_reduce(tensors[node.x])
        if isinstance(node, AllReduceWithResidual):
            return self._collective.all_reduce(tensors[node.x]) + tensors[node.residual]
        if isinstance(node, AllGather):
            return self._collective.all_gather(tensors[node.x], node.local, node.out.width)
        operands = Tensors({value.tensor: tensors.held[value.tensor] for value in node.inputs})
        # An offloaded expert is given only some of the step's rows, so the inputs know best.
        alike = (len(given) for tensor, given in operands.held.items() if tensor.rows is node.out.rows)
        rows = next(alike, self.row_counts[node.out.rows])
        for tensor in (node.out, *node.temporaries):
            operands.held[tensor] = torch.empty(rows, tensor.width)
        program = Program(self._lowering.machine)
        self._lowering.lower(node, operands, program)
        program.run(rows, rows)
        return operands.held[node.out]

    def adopt(self, x: Tensor) -> Tensor:
        return x.float().contiguous()

    def read_input(self, name: StepInput) -> Tensor:
        return self._lowering.inputs.named[name][: self.row_counts[name.rows], 0].long()

    def read_vector(self, vector: Vector) -> Tensor:
        return self._lowering.store.vectors[vector][0]


class _Runner:
    """What the two runners share."""

    def __init__(self, lowering: Lowering, collective: Collective) -> None:
        self.inputs = lowering.inputs
        self._lowering = lowering
        self._eager = EagerKernels(lowering, collective)

    def cache_of(self, cache: CacheSpec) -> Tensor:
        return self._lowering.cache.layers[cache]

    def copy_state(self, source: int, target: int) -> None:
        self._lowering.cache.copy_state(source, target)

    def make_sampler(self) -> HostSampler:
        return HostSampler(SamplingKernel(self._lowering.machine))


class ReplayRunner(_Runner):
    """Ops take their row counts when they run, so the same programs serve every prefill and decode step."""

    def __init__(self, graph: Graph, lowering: Lowering, collective: Collective) -> None:
        super().__init__(lowering, collective)
        self._collectives_are_native = isinstance(collective, SharedMemory)
        liveness = Liveness(graph)
        capacity = lowering.inputs.capacity
        buffers = [torch.zeros(capacity.rows(shape.rows), shape.width) for shape in liveness.buffers]
        self._tensors = Tensors({tensor: buffers[index] for tensor, index in liveness.buffer_of.items()})
        self.stages = self._compile(graph.nodes)
        self._logits_stages = self._compile(graph.entry_points["logits"].nodes)
        self._hidden = graph.entry_points["hidden"].result
        # A step empties the CPU's caches, after which any call into torch takes some 50 microseconds.
        logits = self._tensors[graph.logits]
        self._logits = [logits[:rows] for rows in range(len(logits) + 1)]

    def step(self, tokens: int, logits_rows: int) -> Tensor:
        self._lowering.position_tables.refill(tokens)
        for stage in self.stages:
            stage(tokens, logits_rows)
        return self._logits[logits_rows]

    def more_logits(self, logits_rows: int) -> Tensor:
        for stage in self._logits_stages:
            stage(0, logits_rows)
        return self._logits[logits_rows]

    def hidden(self, tokens: int) -> Tensor:
        return self._tensors[self._hidden][:tokens]

    def _compile(self, nodes: Sequence[Node]) -> list[Stage]:
        """Gives one program for each segment. A resident model on shared memory is a single segment."""
        stages: list[Stage] = []
        for segment in split(nodes, self._runs_on_host):
            if segment.on_host:
                stages += [partial(self._run_on_host, node) for node in segment.nodes]
            else:
                program = Program(self._lowering.machine)
                for node in segment.nodes:
                    self._lowering.lower(node, self._tensors, program)
                stages.append(program.run)
        return stages

    def _runs_on_host(self, node: Node) -> bool:
        is_collective = isinstance(node, AllReduce | AllReduceWithResidual | AllGather)
        return isinstance(node, HostNode) or (is_collective and not self._collectives_are_native)

    def _run_on_host(self, node: Node, tokens: int, logits_rows: int) -> None:
        counts = self._eager.row_counts = {Rows.TOKENS: tokens, Rows.LOGITS: logits_rows}
        if rows := counts[node.out.rows]:
            buffers = self._tensors.held
            filled = Tensors({x.tensor: buffers[x.tensor][: counts[x.rows]] for x in node.inputs})
            run_node(node, self._eager, filled)
            buffers[node.out][:rows] = filled.held[node.out]


class EagerRunner(_Runner):
    """Runs a model that does some of its work in torch."""

    def __init__(self, graph: Graph, lowering: Lowering, collective: Collective) -> None:
        super().__init__(lowering, collective)
        self._interpreter = Interpreter(graph, self._eager, self.inputs)

    def step(self, tokens: int, logits_rows: int) -> Tensor:
        self._eager.row_counts[Rows.TOKENS] = tokens
        self._lowering.position_tables.refill(tokens)
        self._interpreter.run_hidden()
        return self.more_logits(logits_rows)

    def hidden(self, tokens: int) -> Tensor:
        return self._interpreter.hidden()

    def more_logits(self, logits_rows: int) -> Tensor:
        self._eager.row_counts[Rows.LOGITS] = logits_rows
        return self._interpreter.run_logits() if logits_rows else torch.empty(0, 0)
