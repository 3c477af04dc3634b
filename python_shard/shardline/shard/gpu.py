"""What a shard does on a GPU alone: it opens the card, and measures how much is left for the KV cache."""

import gc

import torch

from shardline.distributed.collectives import check_collective
from shardline.engine.engine import Engine, Extras
from shardline.graph.backend import Backend, BackendSpec
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.memory.gpu import Reading, spare_for_cache
from shardline.problems import Problem
from shardline.proto import control_pb2 as control


def open_gpu(deployment: control.Deployment, device: torch.device) -> Reading | None:
    """Gives the card's memory before this rank has allocated anything, or `None` on a CPU."""
    if device.type != "cuda":
        return None
    if (visible := torch.cuda.device_count()) < deployment.gpus:
        message = f"a GPU has vanished: {visible} of {deployment.gpus} are left"
        raise Problem("gpus", "--device", message, "See `nvidia-smi` and `dmesg`; the host may need a reboot")
    torch.cuda.set_device(device)
    return Reading.take()


def measure_spare_bytes(
    job: control.ShardJob,
    spec: BackendSpec,
    backend: Backend,
    graph: Graph,
    capacity: Capacity,
    first: Reading,
    extras: Extras,
) -> int:
    """Gives what the weights and the workspace leave. All ranks call this together."""
    deployment = job.deployment
    device = torch.device("cuda", job.gpu) if deployment.device == "cuda" else torch.device("cpu")
    ranks_here = deployment.shards // (deployment.hosts or 1)
    sharers = len(range(job.gpu, ranks_here, deployment.gpus))

    def spare_now() -> int:
        # Ranks may share a card, so none may allocate or free while another measures.
        check_collective(backend.collective, device)
        now = Reading.take()
        check_collective(backend.collective, device)
        return spare_for_cache(first, now, deployment.gpu_budget_bytes, sharers, deployment.has_served)

    # Nothing that the self-test left may count as in use.
    gc.collect()
    torch.cuda.empty_cache()
    if not spec.measures_workspace:
        return spare_now() - spec.workspace_bytes(graph, capacity, bool(deployment.offloaded))
    # An engine with next to no cache captures its CUDA graphs and runs its largest steps.
    engine = Engine(backend, graph, capacity, dict.fromkeys(graph.groups, 1), extras)
    engine.run_largest_steps()
    spare = spare_now()
    del engine
    # A CUDA graph that is collected during a later capture would spoil that.
    gc.collect()
    torch.cuda.empty_cache()
    return spare
