"""What the plan needs to know of the Triton back end, and how it starts."""

import os
from collections.abc import Iterator

import torch

from shardline.backends.shared_memory import collective_of
from shardline.backends.triton import host
from shardline.backends.triton.card import BLOCK_SIZE, MAX_INDEX_MERITS
from shardline.backends.workspace import FLOAT_BYTES, activation_floats, step_floats
from shardline.graph.backend import Backend, BackendSetup, BackendSpec, Target
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.graph.nodes import MixExperts, SelectEntries
from shardline.problems import Problem


class TritonSpec(BackendSpec):
    name = "triton"
    block_size = BLOCK_SIZE
    captures_cuda_graphs = True
    measures_workspace = True

    def problems(self, target: Target) -> Iterator[Problem]:
        if not target.has_bfloat16:
            message = "`--kernels triton` cannot run `linear`, or any other op, on a GPU below sm_80"
            yield Problem("arguments", "--kernels", message, "Use `--kernels auto`")
        elif target.is_present:
            yield from host.triton_problems(compiles=target.kind == "cuda")

    def workspace_bytes(self, graph: Graph, capacity: Capacity, offloaded: bool) -> int:
        """This is the plan's estimate. A shard on a GPU measures the real size."""
        # Activations have 16 bits, so counting them as float32 leaves as much again for temporaries.
        floats = activation_floats(graph, capacity) + step_floats(graph, capacity, self.block_size)
        # The sampler counts each slot's tokens, and copies the logits of some rows.
        floats += 2 * capacity.sequences * graph.vocabulary
        # Each token has a result from each of its experts.
        mixtures = (node for node in graph.nodes if isinstance(node, MixExperts))
        floats += capacity.tokens * max(
            (node.routes.width // 2 * node.out.width for node in mixtures), default=0
        )
        if any(isinstance(node, SelectEntries) for node in graph.nodes):
            floats += min(MAX_INDEX_MERITS, capacity.tokens * capacity.positions)
        return FLOAT_BYTES * floats

    def start(self, setup: BackendSetup) -> Backend:
        os.environ["TRITON_INTERPRET"] = str(int(setup.device.type == "cpu"))
        from shardline.backends.triton.backend import TritonBackend
        from shardline.backends.triton.queue import queue_for

        torch.set_num_threads(setup.threads)
        collective = collective_of(setup.link)
        verdict_folder = host.cache_folder() / "shardline" if setup.trials.remembers else None
        return TritonBackend(
            *(queue_for(setup.device), setup.dtype, collective, setup.graph_batches, setup.is_named),
            *(setup.trials, verdict_folder),
        )

    def first_contact(self, device: torch.device) -> Iterator[str]:
        os.environ["TRITON_INTERPRET"] = str(int(device.type == "cpu"))
        from shardline.backends.triton.self_test.first_contact import first_contact

        return first_contact(device)
