"""Runs a checkpoint with a thread for each rank, which is many times quicker than starting a server."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from in_memory import fill_step
from shardline.arithmetic import ceil_div
from shardline.backends.native import self_test as isa
from shardline.backends.native.backend import NativeBackend
from shardline.backends.native.library import Machine
from shardline.backends.reference.backend import ReferenceBackend
from shardline.distributed.collectives import Alone
from shardline.engine.engine import Engine
from shardline.graph.inputs import Capacity
from shardline.graph.trace import trace
from shardline.models.loader import ModelLoader
from shardline.problems import Problems
from shardline.proto.control_pb2 import ModelOptions
from shardline.weights.sharding import ShardPlan
from shardline.weights.sources.files import open_local
from shardline.weights.sources.headers import open_source

PROMPT = random.Random(0).choices(range(263), k=61)
ALONE = Alone()


class Threads:
    def __init__(self, plan, parts, barrier):
        self.plan, self._parts, self._barrier = plan, parts, barrier

    def _exchange(self, part, combine):
        self._parts[self.plan.rank] = part
        self._barrier.wait()
        result = combine(self._parts)
        self._barrier.wait()
        return result

    def all_reduce(self, part):
        return self._exchange(part, sum)

    def all_gather(self, part, ours, width):
        return self._exchange(part, lambda parts: torch.cat(parts, dim=1))


def on_threads(ranks, run):
    """Calls `run` with each rank's collective, and gives the results."""
    parts, barrier = [None] * ranks, threading.Barrier(ranks)

    def run_rank(rank):
        try:
            return run(Threads(ShardPlan(rank, ranks), parts, barrier))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        runs = [pool.submit(run_rank, rank) for rank in range(ranks)]
    runs.sort(key=lambda run: isinstance(run.exception(), threading.BrokenBarrierError))
    return [run.result() for run in runs]


def loader_of(path, problems, trusted=False, **options):
    files = open_local(path)
    options = ModelOptions(trust_remote_code=trusted, **options)
    return ModelLoader.read(open_source(files, problems), files.folder, files.folder, options, problems)


def problems_of(path, **options):
    """What `check` would find in the weights and the config."""
    problems = Problems()
    with problems.collecting():
        loader_of(path, problems, **options).build(ShardPlan(0, 1), problems)
    return {problem.subject: problem for problem in problems}


def logits_of(
    path,
    tokens=PROMPT,
    ranks=1,
    kernels="native",
    dtype=torch.float32,
    chunks=(23, 1, 1, 17),
    load=None,
    **options,
):
    """For every token. Steps take `chunks` tokens each, and the last takes the rest.

    `kernels` is a back end's name, or makes one from a dtype and a collective. `load` may take the place
    of loading all weights, and returns the graph to run.
    """
    problems = Problems()
    loader = loader_of(path, problems, **options)
    built = [loader.build(ShardPlan(rank, ranks), problems) for rank in range(ranks)]
    problems.raise_first()

    def run(collective):
        model, checkpoint = built[collective.plan.rank]
        if kernels == "native":
            backend = NativeBackend(Machine(isa.candidates()[0], 1), dtype, collective)
        elif callable(kernels):
            backend = kernels(dtype, collective)
        else:
            backend = ReferenceBackend(torch.device("cpu"), dtype, collective)
        graph = trace(model, ranks)
        if load:
            graph = load(loader, graph, checkpoint.weights, backend)
        else:
            backend.load(checkpoint.weights, lambda count: None)
        return torch.cat(list(_steps(backend, graph, tokens, chunks)))

    first, *others = on_threads(ranks, run)
    assert all(torch.equal(first, other) for other in others)
    return first


def backend_of(kernels, collective=ALONE):
    """One rank in float32."""
    if kernels == "triton":
        # This skips the test where Triton is absent.
        from on_triton import for_a_thread

        backend = for_a_thread(torch.float32, collective)
        backend.graph_batches = [4]
        return backend
    if kernels == "native":
        return NativeBackend(Machine(isa.candidates()[0], 1), torch.float32, collective)
    return ReferenceBackend(torch.device("cpu"), torch.float32, collective)


def engine_of(path, kernels):
    """It has room for four sequences of 64 tokens."""
    model, checkpoint = loader_of(path, Problems()).build(ShardPlan(0, 1), Problems())
    backend = backend_of(kernels)
    backend.load(checkpoint.weights, lambda count: None)
    graph = trace(model)
    return Engine(backend, graph, Capacity(128, 4, 64), dict.fromkeys(graph.groups, 16))


def _steps(backend, graph, tokens, chunks):
    # There are enough blocks for any block size down to 8.
    blocks = dict.fromkeys(graph.groups, ceil_div(len(tokens), 8))
    runner, start = backend.compile(graph, Capacity(len(tokens), len(tokens), len(tokens)), blocks), 0
    for table in runner.inputs.block_tables.values():
        table[0] = torch.arange(table.shape[1]).flip(0)
    for count in (*chunks, len(tokens)):
        if count := min(count, len(tokens) - start):
            fill_step(runner.inputs, [(0, start, count)], tokens[start : start + count])
            yield runner.step(count, count).to("cpu", copy=True)
            start += count


def assert_close(logits, expected, tolerance=2e-4):
    torch.testing.assert_close(logits.log_softmax(1), expected.log_softmax(1), atol=tolerance, rtol=0)
