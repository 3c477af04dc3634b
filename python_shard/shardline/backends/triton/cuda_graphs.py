"""Decode steps as CUDA graphs, one for each batch size and segment. A step is padded to the next size."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.queue import Call, Queue
from shardline.backends.triton.rowwise import Rowwise
from shardline.graph.execution import HostNode, Kernels, Tensors, run_node, run_nodes
from shardline.graph.graph import Graph
from shardline.graph.inputs import Rows
from shardline.graph.liveness import Liveness
from shardline.graph.nodes import Node, TensorSpec
from shardline.graph.segments import Segment, split


@dataclass(frozen=True)
class Capture:
    replay: Call
    # The `[batch, width]` buffers that it reads earlier segments' tensors from.
    inputs: dict[TensorSpec, Tensor]
    # What is alive when it ends. Each replay fills these anew.
    outputs: dict[TensorSpec, Tensor]


class DecodeGraphs:
    """A resident model is one segment. Offloaded matmuls cut it into several, and run in between."""

    def __init__(
        self,
        queue: Queue,
        graph: Graph,
        kernels: Kernels,
        liveness: Liveness,
        inputs: DeviceInputs,
        dtype: torch.dtype,
        deliver_logits: Callable[[Tensor], None],
    ) -> None:
        self._queue = queue
        self._graph = graph
        self._kernels = kernels
        self._liveness = liveness
        self._inputs = inputs
        self._dtype = dtype
        self._deliver_logits = deliver_logits
        self._segments = split(graph.nodes, lambda node: isinstance(node, HostNode))
        self._batches: list[int] = []
        self._captures: dict[tuple[int, Segment], Capture] = {}
        # Tensors pass between segments in buffers that all batch sizes share, by liveness buffer and dtype.
        self._shared: dict[tuple[int, torch.dtype], Tensor] = {}

    def capture(self, batches: Sequence[int]) -> None:
        """All ranks must do so together. The batches hold only padding, so no cache is written."""
        capacity = self._inputs.capacity
        self._batches = sorted({min(batch, capacity.sequences, capacity.tokens) for batch in batches})
        # The few small ops between two offloaded matmuls would make thousands of graphs, and gain nothing.
        segments = [each for each in self._segments if not each.on_host and _has_weights(each)]
        # The largest batch goes first, so that the others fit into its memory.
        wanted = [(batch, segment) for batch in reversed(self._batches) for segment in segments]
        if not wanted:
            return
        self._inputs.send(0, 0, padded_to=self._batches[-1])
        # All buffers exist before the first capture, so that none comes from the graphs' own memory.
        for segment in segments:
            if segment is not self._segments[-1]:
                self._buffers_of(self._live_out(segment), self._batches[-1])
        inputs = [self._buffers_of(segment.live_in, batch) for batch, segment in wanted]
        works = [partial(self._run, *key, given) for key, given in zip(wanted, inputs, strict=True)]
        for key, given, (replay, outputs) in zip(wanted, inputs, self._queue.capture(works), strict=True):
            self._captures[key] = Capture(replay, given, outputs)

    def batch_for(self, tokens: int, logits_rows: int) -> int | None:
        """Gives the batch size that serves this step, if it has one token for each sequence."""
        index = bisect_left(self._batches, tokens)
        if not self._captures or index == len(self._batches) or not 0 < logits_rows <= tokens:
            return None
        return self._batches[index] if tokens == len(self._inputs.spans_of(tokens)) else None

    def replay(self, batch: int, tokens: int, logits_rows: int) -> Tensors:
        """Runs a step whose inputs were sent padded to `batch`, and gives the tensors that outlast it."""
        tensors = Tensors()
        for segment in self._segments:
            if capture := self._captures.get((batch, segment)):
                for tensor, buffer in capture.inputs.items():
                    if tensors.held[tensor].data_ptr() != buffer.data_ptr():
                        buffer.copy_(tensors.held[tensor])
                capture.replay()
                tensors.held.update(capture.outputs)
                self._release(tensors, capture)
            elif segment.on_host:
                for node in segment.nodes:
                    self._run_unpadded(node, tensors, batch, {Rows.TOKENS: tokens, Rows.LOGITS: logits_rows})
            else:
                run_nodes(segment.nodes, self._kernels, tensors, self._liveness)
        if (batch, self._segments[-1]) not in self._captures:
            self._deliver_logits(tensors[self._graph.logits])
        return tensors

    def _run(
        self, batch: int, segment: Segment, inputs: dict[TensorSpec, Tensor]
    ) -> dict[TensorSpec, Tensor]:
        self._inputs.shape_as(batch)
        tensors = Tensors(dict(inputs))
        run_nodes(segment.nodes, self._kernels, tensors, self._liveness)
        if segment is self._segments[-1]:
            self._deliver_logits(tensors[self._graph.logits])
            # Holding the logits of every batch size would take gigabytes.
            tensors.held.pop(self._graph.logits.tensor)
            return dict(tensors.held)
        outputs = self._buffers_of(self._live_out(segment), batch)
        for tensor, buffer in outputs.items():
            if tensor not in inputs:
                Rowwise(self._queue).combine(tensors.held[tensor], out=buffer)
        return outputs

    def _live_out(self, segment: Segment) -> list[TensorSpec]:
        dead = {tensor for node in segment.nodes for tensor in self._liveness.dead_after[node]}
        return [tensor for tensor in (*segment.live_in, *segment.written) if tensor not in dead]

    def _buffers_of(self, tensors: Sequence[TensorSpec], batch: int) -> dict[TensorSpec, Tensor]:
        buffers = {}
        for tensor in tensors:
            dtype = torch.float32 if tensor.float32 else self._dtype
            key = (self._liveness.buffer_of[tensor], dtype)
            if key not in self._shared:
                self._shared[key] = self._queue.empty(self._batches[-1], tensor.width, dtype=dtype).zero_()
            buffers[tensor] = self._shared[key][:batch]
        return buffers

    def _release(self, tensors: Tensors, capture: Capture) -> None:
        for tensor in capture.inputs.keys() - capture.outputs.keys():
            del tensors.held[tensor]

    def _run_unpadded(self, node: Node, tensors: Tensors, batch: int, real_rows: dict[Rows, int]) -> None:
        """Rows of padding would choose experts too, which would then be read from the disk for nothing."""
        real = Tensors({x.tensor: tensors.held[x.tensor][: real_rows[x.rows]] for x in node.inputs})
        run_node(node, self._kernels, real)
        result = real.held[node.out]
        tensors.held[node.out] = functional.pad(result, (0, 0, 0, batch - len(result)))
        for dead in self._liveness.dead_after[node]:
            tensors.held.pop(dead, None)


def _has_weights(segment: Segment) -> bool:
    return any(node.matrices for node in segment.nodes)
