"""Steps that are recorded once for each of a few sizes, and replayed. A step is padded to the next size.

Each entry point is recorded as a launch list. All but those of large steps then become CUDA graphs.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.triton.arena import Arena
from shardline.backends.triton.inputs import DeviceInputs, StepShape
from shardline.backends.triton.queue import Call, LaunchList, Queue
from shardline.backends.triton.step_sizes import StepSizes
from shardline.graph.execution import Kernels, Tensors, run_node, run_nodes
from shardline.graph.graph import Graph
from shardline.graph.inputs import Rows
from shardline.graph.liveness import Liveness
from shardline.graph.nodes import Node, TensorSpec
from shardline.graph.segments import Segment, split


@dataclass
class Recording:
    launches: LaunchList
    # This is the launch list itself, or its CUDA graph.
    replay: Call
    # The `[rows, width]` buffers that it reads earlier segments' tensors from.
    inputs: dict[TensorSpec, Tensor]
    # What is alive when it ends. Each replay fills these anew.
    outputs: dict[TensorSpec, Tensor]


class RecordedSteps:
    """An entry point is one segment, unless offloaded matmuls or plain torch must run in between."""

    def __init__(
        self,
        queue: Queue,
        graph: Graph,
        kernels: Kernels,
        liveness: Liveness,
        inputs: DeviceInputs,
        dtype: torch.dtype,
        logits: Tensor,
        runs_on_host: Callable[[Node], bool],
    ) -> None:
        """`logits` is the float32 `[logits rows, vocabulary]` buffer that a step ends in."""
        self._queue = queue
        self._graph = graph
        self._kernels = kernels
        self._liveness = liveness
        self._inputs = inputs
        self._dtype = dtype
        self._logits = logits
        self._hidden_segments = split(graph.entry_points["hidden"].nodes, runs_on_host)
        self._logits_segments = split(graph.entry_points["logits"].nodes, runs_on_host)
        self._sizes = StepSizes()
        self._arena = Arena(queue.device)
        # The key has a step's shape for `hidden`, and a number of rows for `logits`.
        self._recordings: dict[tuple[StepShape | int, Segment], Recording] = {}
        # Tensors pass between segments in buffers that all sizes share, by liveness buffer and dtype.
        self._shared: dict[tuple[int, torch.dtype], Tensor] = {}
        # These are the latest step's rows, without the padding.
        self._real_rows = dict.fromkeys(Rows, 0)

    def record(self, sizes: StepSizes, as_graphs: bool) -> None:
        """All ranks must do so together. Capturing runs steps of only padding, which write no cache."""
        if any(segment.on_host for segment in self._hidden_segments):
            # There would be thousands of recordings, for steps that wait for the host anyway.
            sizes = sizes._replace(mixed=())
        shapes = sizes.shapes()
        if not shapes:
            return
        self._sizes = sizes
        self._max_rows = {Rows.TOKENS: shapes[0].tokens, Rows.LOGITS: sizes.logits[-1]}
        self._inputs.send(0, 0, shapes[0])
        for shape in shapes:
            for segment in filter(_is_worth_recording, self._hidden_segments):
                self._inputs.begin(shape)
                self._record(shape, segment, self._max_rows | {Rows.TOKENS: shape.tokens})
        for rows in reversed(sizes.logits):
            for segment in filter(_is_worth_recording, self._logits_segments):
                self._inputs.logits_rows = rows
                self._record(rows, segment, self._max_rows | {Rows.LOGITS: rows})
        if as_graphs:
            small = [each for (size, _), each in self._recordings.items() if not self._is_large(size)]
            replays = self._queue.capture([recording.launches for recording in small])
            for recording, replay in zip(small, replays, strict=True):
                recording.replay = replay

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Meanwhile steps are padded as ever, and make their launches one by one."""
        recordings, self._recordings = self._recordings, {}
        try:
            yield
        finally:
            self._recordings = recordings

    def shape_for(self, exact: StepShape) -> StepShape | None:
        """Gives the recorded shape that serves a step, if any does."""
        if not exact.is_mixed and (batch := _next_size(self._sizes.decode, exact.tokens)):
            return StepShape(batch, False)
        tokens = _next_size(self._sizes.mixed, exact.tokens)
        return StepShape(tokens, True) if tokens else None

    def run_hidden(self, tokens: int) -> Tensors:
        """Runs a step that was sent with a recorded shape, and gives the tensors that outlast it."""
        shape, tensors = self._inputs.shape, Tensors()
        self._real_rows[Rows.TOKENS] = tokens
        for segment in self._hidden_segments:
            self._replay(shape, segment, tensors, shape.tokens)
        return tensors

    def run_logits(self, hidden: Tensors, logits_rows: int) -> None:
        tensors = hidden.copy()
        rows = self._inputs.logits_rows = _next_size(self._sizes.logits, logits_rows)
        self._real_rows[Rows.LOGITS] = logits_rows
        for segment in self._logits_segments:
            self._replay(rows, segment, tensors, rows)
        if (rows, self._logits_segments[-1]) not in self._recordings:
            self._logits[:rows].copy_(tensors[self._graph.logits])

    def _is_large(self, size: StepShape | int) -> bool:
        return (
            isinstance(size, StepShape) and size.is_mixed and size.tokens > self._queue.card.max_graph_tokens
        )

    def _record(self, size: StepShape | int, segment: Segment, rows: dict[Rows, int]) -> None:
        inputs = self._buffers_of(segment.live_in, rows)
        ends_step = segment is self._logits_segments[-1]
        outputs = {} if ends_step else self._buffers_of(self._live_out(segment), rows)
        tensors = Tensors(dict(inputs))
        with self._queue.recording(self._arena) as launches:
            for node in segment.nodes:
                self._arena.keep_only(tensors.held.values())
                run_nodes([node], self._kernels, tensors, self._liveness)
            if ends_step:
                self._queue.call(self._logits[: rows[Rows.LOGITS]].copy_, tensors[self._graph.logits])
            for tensor, buffer in outputs.items():
                if tensor not in inputs:
                    self._queue.call(buffer.copy_, tensors.held[tensor])
        self._recordings[size, segment] = Recording(launches, launches, inputs, outputs)

    def _replay(self, size: StepShape | int, segment: Segment, tensors: Tensors, rows: int) -> None:
        if recording := self._recordings.get((size, segment)):
            for tensor, buffer in recording.inputs.items():
                held = tensors.held.pop(tensor)
                if held.untyped_storage() is not buffer.untyped_storage():
                    buffer[: len(held)].copy_(held)
            recording.replay()
            tensors.held.update(recording.outputs)
        elif segment.on_host:
            for node in segment.nodes:
                self._run_unpadded(node, tensors, rows)
        else:
            run_nodes(segment.nodes, self._kernels, tensors, self._liveness)

    def _live_out(self, segment: Segment) -> list[TensorSpec]:
        dead = {tensor for node in segment.nodes for tensor in self._liveness.dead_after[node]}
        return [tensor for tensor in (*segment.live_in, *segment.written) if tensor not in dead]

    def _buffers_of(self, tensors: Sequence[TensorSpec], rows: dict[Rows, int]) -> dict[TensorSpec, Tensor]:
        buffers = {}
        for tensor in tensors:
            dtype = torch.float32 if tensor.float32 else self._dtype
            key = (self._liveness.buffer_of[tensor], dtype)
            if key not in self._shared:
                shape = (self._max_rows[tensor.rows], tensor.width)
                self._shared[key] = torch.zeros(shape, dtype=dtype, device=self._queue.device)
            buffers[tensor] = self._shared[key][: rows[tensor.rows]]
        return buffers

    def _run_unpadded(self, node: Node, tensors: Tensors, rows: int) -> None:
        """Rows of padding would choose experts too, which would then be read from the disk for nothing."""
        real = Tensors({x.tensor: tensors.held[x.tensor][: self._real_rows[x.rows]] for x in node.inputs})
        run_node(node, self._kernels, real)
        result = real.held[node.out]
        tensors.held[node.out] = functional.pad(result, (0, 0, 0, rows - len(result)))
        for dead in self._liveness.dead_after[node]:
            tensors.held.pop(dead, None)


def _is_worth_recording(segment: Segment) -> bool:
    """The few small ops between two offloaded matmuls would make thousands of graphs, and gain nothing."""
    return not segment.on_host and any(node.matrices for node in segment.nodes)


def _next_size(sizes: Sequence[int], rows: int) -> int:
    """Gives 0 if there is none."""
    index = bisect_left(sizes, rows)
    return sizes[index] if index < len(sizes) else 0
