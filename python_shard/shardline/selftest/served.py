"""A random model on a back end, started as a shard starts a real one."""

from dataclasses import dataclass

import torch

from shardline.arithmetic import ceil_div
from shardline.backends.registry import REFERENCE
from shardline.engine.engine import Engine
from shardline.graph.backend import Backend, BackendSpec
from shardline.graph.cache import RECURRENT
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.graph.trace import trace
from shardline.memory.host import cores
from shardline.offload.loading import load_offloaded
from shardline.offload.pieces import CPU, groups_of, is_experts
from shardline.problems import size_text
from shardline.proto import control_pb2 as control
from shardline.selftest.host import Host
from shardline.selftest.process import StageFailure
from shardline.selftest.random_model import RandomModel
from shardline.selftest.traffic import Traffic
from shardline.weights.handles import total_bytes

# torch may reserve this share of the weights' bytes, and so many more, before the plan counts as wrong.
MAX_RESERVED_SHARE, MAX_RESERVED_EXTRA = 1.02, 64 << 20


@dataclass(frozen=True)
class Served:
    traffic: Traffic
    # The kernel of each op.
    kernels: dict[str, str]
    weight_bytes: int
    # What torch's allocator took for them, on a GPU.
    reserved_bytes: int

    @property
    def kernel_names(self) -> str:
        return ", ".join(sorted(set(self.kernels.values())))


def serve(
    host: Host, spec: BackendSpec, model: RandomModel, capacity: Capacity, cache_tokens: int, repeats: int = 0
) -> Served:
    """A kernel that steps down fails the stage."""
    backend = host.start(spec, capacity.sequences, repeats)
    graph = trace(model, 1)
    weight_bytes = total_bytes(model.weights.all, host.dtype)
    before = _reserved_bytes(host)
    if model.experts_on_cpu and spec is not REFERENCE:
        graph = _with_experts_on_cpu(host, backend, graph, model)
    else:
        backend.load(model.weights.all, lambda count: None)
    reserved = _reserved_bytes(host) - before
    if reserved > MAX_RESERVED_SHARE * weight_bytes + MAX_RESERVED_EXTRA:
        raise StageFailure(f"torch reserved {size_text(reserved)} for {size_text(weight_bytes)} of weights")
    kernels = backend.choose_kernels(graph, capacity)
    if backend.warnings:
        raise StageFailure("; ".join(backend.warnings))
    paged_blocks = ceil_div(cache_tokens, spec.block_size) + capacity.sequences
    blocks = {group: capacity.sequences if group == RECURRENT else paged_blocks for group in graph.groups}
    engine = Engine(backend, graph, capacity, blocks)
    engine.warm_up()
    return Served(Traffic(engine, capacity, blocks, graph.vocabulary), kernels, weight_bytes, reserved)


def _with_experts_on_cpu(host: Host, backend: Backend, graph: Graph, model: RandomModel) -> Graph:
    deployment = control.Deployment(
        dtype=str(host.dtype).removeprefix("torch."),
        shards=1,
        cores=cores(),
        offloaded=dict.fromkeys(filter(is_experts, groups_of(graph)), CPU),
    )
    loaded = load_offloaded(
        deployment, None, graph, model.weights.all, backend, host.device, lambda count: None
    )
    return graph.map_nodes(loaded.rewrite)


def _reserved_bytes(host: Host) -> int:
    if not host.is_gpu:
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
