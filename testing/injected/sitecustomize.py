"""Plants the faults that `harness.injecting` names in the fork parent, and so in every shard."""

import ctypes
import json
import os
import shutil
import signal
import time
from pathlib import Path

from shardline.memory import host

# This import comes before the fork parent's own, and must keep to the budget as that one does.
with host.unmapping_torchs_code():
    import torch

    from shardline.backends.native.backend import NativeBackend
    from shardline.backends.triton.spec import TritonSpec
    from shardline.engine.engine import Engine
    from shardline.jobs import shard_job
    from shardline.memory.gpu import Reading
    from shardline.probe import findings
    from shardline.shard import gpu

FAULTS = json.loads(os.environ["FAULTS"])
RANK = [0] if FAULTS.get("outside_a_shard") else []

time.sleep(FAULTS.get("import_takes_seconds", 0))
if "import_freezes_if" in FAULTS and Path(FAULTS["import_freezes_if"]).exists():
    Path(FAULTS["import_freezes_if"]).write_text("frozen")
    signal.raise_signal(signal.SIGSTOP)
if "resting_bytes" in FAULTS:
    host.resting_bytes = lambda: FAULTS["resting_bytes"]
if "disk_is_full_while" in FAULTS:
    from shardline.block_store import files

    def open_on_a_full_disk(folder, name, flags, _open=files._open):
        opened = _open(folder, name, flags)
        if flags & os.O_EXCL and Path(FAULTS["disk_is_full_while"]).exists():
            os.close(opened)
            return os.open("/dev/full", os.O_WRONLY)
        return opened

    files._open = open_on_a_full_disk
if "free_disk_bytes" in FAULTS:
    usage = shutil.disk_usage("/")._replace(free=FAULTS["free_disk_bytes"])
    shutil.disk_usage = lambda path: usage


def before(owner, name):
    def wrap(hook):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **named: (hook(*args), original(*args, **named))[1])

    return wrap


def is_faulty():
    return [FAULTS.get("rank", RANK[0])] == RANK


@before(findings, "examine")
def examine(*_):
    if FAULTS.get("probe_freezes"):
        signal.raise_signal(signal.SIGSTOP)


@before(shard_job, "serve")
def note_rank(job, *_):
    RANK.append(job.rank)
    if FAULTS.get("lose_gpu") and job.generation > 0:
        job.deployment.device, job.deployment.gpus = "cuda", torch.cuda.device_count() + 1
    if FAULTS.get("kernels_as_if_auto"):
        job.deployment.kernels_named = False
    if "card_has_free" in FAULTS:
        reading = Reading(FAULTS["card_has_free"], 16 << 30, 0)
        job.deployment.gpus, job.deployment.gpu_budget_bytes = 1, reading.total
        gpu.open_gpu = Reading.take = lambda *_: reading
    if FAULTS.get("nccl_on_one_card"):
        # NCCL refuses two ranks on one card only if it takes them to be on one host.
        job.deployment.collective, os.environ["NCCL_HOSTID"] = "nccl", f"rank-{job.rank}"


def start_triton(spec, setup, start=TritonSpec.start):
    backend = start(spec, setup)
    queue_type = type(backend.queue)
    launch, capture = queue_type.launch, queue_type.capture

    def launch_wrongly(queue, kernel, grid, out, *arguments, **settings):
        name, is_safe = kernel.fn.__name__, queue.card.safe_tiles
        if name in FAULTS.get("crashing_kernels", ()):
            ctypes.string_at(0)
        if name in FAULTS.get("hanging_kernels", ()) and not is_safe:
            time.sleep(3600)
        launch(queue, kernel, grid, out, *arguments, **settings)
        if name in FAULTS.get("wrong_kernels", ()) or (name in FAULTS.get("wrong_tiles", ()) and not is_safe):
            queue.call(out.view(-1)[-max(1, out.shape[-1] // 2) :].add_, 1)

    def capture_wrongly(queue, lists):
        if FAULTS.get("capture") == "raises":
            raise RuntimeError("operation not permitted when stream is capturing")
        return [lambda: None] * len(lists) if FAULTS.get("capture") == "is empty" else capture(queue, lists)

    if is_faulty():
        queue_type.launch, queue_type.capture = launch_wrongly, capture_wrongly
    return backend


TritonSpec.start = start_triton


@before(NativeBackend, "load")
def load(*_):
    if not is_faulty():
        return
    while "load_waits_while" in FAULTS and Path(FAULTS["load_waits_while"]).exists():
        time.sleep(0.01)
    if "load_dies_while" in FAULTS and Path(FAULTS["load_dies_while"]).exists():
        os.abort()
    if "load_takes_bytes" in FAULTS:
        torch.ones(FAULTS["load_takes_bytes"], dtype=torch.uint8)


@before(Engine, "warm_up")
def warm_up(*_):
    while "warm_up_waits_while" in FAULTS and Path(FAULTS["warm_up_waits_while"]).exists():
        time.sleep(0.01)
    if is_faulty() and "warm_up_raises" in FAULTS:
        raise RuntimeError(FAULTS["warm_up_raises"])


@before(Engine, "begin")
def begin(engine, step, *_):
    admitted = {token for entry in step.entries for token in entry.admission.tokens}
    if is_faulty() and FAULTS.get("crash_on_token") in admitted:
        ctypes.string_at(0)
    if is_faulty() and FAULTS.get("hang_on_token") in admitted:
        time.sleep(3600)
    if is_faulty() and any(entry.start == FAULTS.get("position") for entry in step.entries):
        while Path(FAULTS["position_waits_while"]).exists():
            time.sleep(0.01)
    if is_faulty() and FAULTS.get("raise_on_token") in admitted:
        raise ValueError("planted in a step")
