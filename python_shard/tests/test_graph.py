"""The graph's passes and seams: liveness, segments, replay beside offloaded layers, and block sizes."""

import pytest
import torch
from in_process import PROMPT, assert_close, loader_of, logits_of
from test_offload import offloading

import families
from in_memory import Formula, Weights
from shardline.backends.native.backend import NativeBackend
from shardline.backends.native.library import Machine
from shardline.backends.reference.backend import ReferenceBackend
from shardline.distributed.collectives import Alone
from shardline.graph import nodes
from shardline.graph.execution import HostNode
from shardline.graph.inputs import Capacity
from shardline.graph.liveness import Liveness
from shardline.graph.trace import trace
from shardline.offload.pieces import DISK
from shardline.problems import Problems
from shardline.weights.sharding import ShardPlan


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return families.make("qwen3", tmp_path_factory.mktemp("model"), num_hidden_layers=3)


@pytest.mark.parametrize("name", ["gemma4-experts", "qwen3_5_moe", "deepseek_v3", "falcon-new"])
def test_no_buffer_is_overwritten_while_a_tensor_in_it_is_needed(tmp_path, name):
    model, _ = loader_of(families.make(name, tmp_path), Problems()).build(ShardPlan(1, 2), Problems())
    graph = trace(model, 2)
    liveness, holds = Liveness(graph), {}
    # The logits are computed twice, as they are for a prompt's log-probabilities.
    for node in (*graph.nodes, *graph.entry_points["logits"].nodes):
        for tensor in (*node.outputs, *node.temporaries):
            holds[liveness.buffer_of[tensor]] = tensor
        used = (*node.outputs, *node.temporaries, *(value.tensor for value in node.inputs))
        assert all(holds[liveness.buffer_of[tensor]] is tensor for tensor in used)
    assert len(liveness.buffers) < len(liveness.buffer_of)


def test_a_pass_replaces_a_node_and_its_readers_stay():
    table = Weights().matrix(8, 8)
    graph = trace(Formula(lambda ops: ops.activate(ops.linear(ops.embed(table, 0), table, None), "relu")))

    def doubling(node):
        is_linear = isinstance(node, nodes.Linear)
        return nodes.Scale(out=node.out, x=node.x, number=2, factors=None) if is_linear else node

    rewritten = graph.map_nodes(doubling)
    assert [node.op for node in rewritten.nodes] == ["embed", "scale", "activate", "pick"]
    assert rewritten.nodes[2] is graph.nodes[2]
    assert rewritten.nodes[2].x.tensor is rewritten.nodes[1].out


def test_resident_layers_keep_their_fusion_and_replay_beside_an_offloaded_one(dense):
    loader = loader_of(dense, Problems())
    model, checkpoint = loader.build(Alone.plan, Problems())
    backend = NativeBackend(Machine("portable", 1), torch.float32, Alone())
    # Three layers, the head and the embedding.
    graph = offloading(torch.float32, (None, DISK, None, None, None))(
        loader, trace(model), checkpoint.weights, backend
    )
    assert sum(isinstance(node, HostNode) for node in graph.nodes) == 4
    runner = backend.compile(graph, Capacity(4, 1, 16), dict.fromkeys(graph.groups, 1))
    # There is a program before, between and after the four paged matmuls.
    assert len(runner.stages) == 9
    first, last = (stage.__self__._ops for stage in (runner.stages[0], runner.stages[-1]))
    assert "add" not in first
    assert (first.count("linear"), last.count("linear")) == (4, 5)


@pytest.mark.parametrize(
    ("name", "tiers"), [("qwen3", (None, DISK, DISK, None)), ("qwen3_moe", (None, None, None, DISK, DISK))]
)
def test_cuda_graphs_replay_the_segments_between_offloaded_nodes(tmp_path, name, tiers):
    on_triton = pytest.importorskip("on_triton")
    model, launches = families.make(name, tmp_path, num_hidden_layers=2), []

    def backend_with(batches):
        def make(dtype, collective):
            backend = on_triton.for_a_thread(dtype, collective)
            backend.graph_batches, compile_graph, launch = batches, backend.compile, backend.queue.launch
            backend.queue.launch = lambda *given, **named: (launches.append(1), launch(*given, **named))
            backend.compile = lambda *given: (compile_graph(*given), launches.clear())[0]
            return backend

        return make

    load, runs = offloading(torch.float32, tiers, on_triton.device), []
    for batches in ([], [2]):
        # Each step has one token, and is padded to two.
        logits = logits_of(model, PROMPT[:2], kernels=backend_with(batches), chunks=(1,), load=load)
        runs.append((logits, len(launches)))
    (eager, eager_launches), (replayed, launches_beside_replay) = runs
    assert_close(replayed, eager, 1e-5)
    assert_close(replayed, logits_of(model, PROMPT[:2]))
    assert launches_beside_replay < eager_launches


@pytest.mark.parametrize("block_size", [8, 32])
def test_a_back_end_may_have_any_block_size(dense, block_size):
    def backend(dtype, collective):
        return ReferenceBackend(torch.device("cpu"), dtype, collective, block_size)

    assert torch.equal(logits_of(dense, kernels=backend), logits_of(dense, kernels="reference"))
