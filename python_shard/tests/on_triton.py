"""The Triton back end on the tests' device: a GPU under `make gpu-check`, and else the interpreter."""

import threading
from dataclasses import replace

import pytest
import torch

from harness import DEVICE
from in_memory import loaded, run_steps
from shardline.distributed.collectives import Alone

pytest.importorskip("triton")

from shardline.backends.triton.backend import TritonBackend
from shardline.backends.triton.queue import queue_for

device = torch.device("cuda", 0) if DEVICE == "cuda" else torch.device("cpu")
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU: `make gpu-check` runs it")
# Of a row's length. 16-bit results are rounded a few times.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
ONE_AT_A_TIME = threading.Lock()
DTYPES = list(TOLERANCES)


def triton_backend(weights, dtype=torch.float32, shipped_tiles=True, batches=(), **card):
    """The interpreter is quicker with its own wide tiles, and proves more with a card's."""
    queue = queue_for(device)
    if DEVICE == "cpu" and shipped_tiles:
        queue.card = replace(queue.card, stretch=1, multiprocessors=4)
    queue.card = replace(queue.card, **card)
    backend = TritonBackend(queue, dtype, Alone())
    backend.graph_batches = batches
    backend.load(weights.all, lambda count: None)
    return backend


def for_a_thread(dtype, collective):
    """For `logits_of`. The interpreter is not made for threads, so ranks take turns at launching."""
    queue = queue_for(device)
    launch = queue.launch

    def launch_alone(*arguments, **settings):
        with ONE_AT_A_TIME:
            launch(*arguments, **settings)

    queue.launch = launch_alone
    return TritonBackend(queue, dtype, collective)


def launches_of(backend):
    """Gives a list that gets the name of each kernel that is launched or recorded from now on."""
    seen, launch = [], backend.queue.launch
    backend.queue.launch = lambda kernel, *given, **named: (
        seen.append(kernel.fn.__name__),
        launch(kernel, *given, **named),
    )
    return seen


def rows_of(backend, *run):
    return torch.cat([rows.cpu() for rows in run_steps(backend, *run) if rows is not None])


def assert_rows_close(found, expected, tolerance):
    lengths = expected.norm(dim=1)
    errors = (found - expected).norm(dim=1) / lengths.clamp(min=lengths.mean())
    assert errors.max() < tolerance


def assert_like_reference(weights, dtype, *run, tolerance=None, **options):
    """`run` is what `run_steps` takes. The reference computes in float32, on the CPU."""
    found = rows_of(triton_backend(weights, dtype, **options), *run)
    assert_rows_close(found, rows_of(loaded(weights, None, dtype), *run), tolerance or TOLERANCES[dtype])
    return found
