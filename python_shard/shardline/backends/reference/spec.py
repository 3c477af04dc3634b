"""What the plan needs to know of the reference back end, and how it starts."""

import torch

from shardline.backends.reference.attention import MAX_ATTENTION_SCORES
from shardline.backends.reference.backend import BLOCK_SIZE, NAME, ReferenceBackend
from shardline.backends.shared_memory import collective_of
from shardline.backends.workspace import FLOAT_BYTES, activation_floats, step_floats
from shardline.graph.backend import Backend, BackendSetup, BackendSpec
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.graph.nodes import Attend, AttendSparse, Recur
from shardline.weights.torch_matrix import MAX_DEQUANTIZED_WEIGHTS


class ReferenceSpec(BackendSpec):
    name = NAME
    block_size = BLOCK_SIZE
    # Its attention takes more memory with each position, so its largest step would be slow to try.
    measures_workspace = False

    def workspace_bytes(self, graph: Graph, capacity: Capacity, offloaded: bool) -> int:
        # Eager ops hold temporaries beside their results.
        floats = 2 * (activation_floats(graph, capacity) + step_floats(graph, capacity, self.block_size))
        floats += 4 * MAX_DEQUANTIZED_WEIGHTS + 2 * MAX_ATTENTION_SCORES
        # Attention copies a sequence's keys and values.
        attending = (node for node in graph.nodes if isinstance(node, Attend | AttendSparse | Recur))
        widest = max((node.out.width for node in attending), default=0)
        return FLOAT_BYTES * (floats + 4 * capacity.positions * widest)

    def start(self, setup: BackendSetup) -> Backend:
        torch.set_num_threads(setup.threads)
        return ReferenceBackend(setup.device, setup.dtype, collective_of(setup.link))
