"""Plants the faults that `harness.injecting` names in the fork parent, and so in every shard."""

import ctypes
import json
import os
import time
from pathlib import Path

import torch

from shardline import shard
from shardline.engine.engine import Engine
from shardline.ops.native.backend import NativeBackend

FAULTS = json.loads(os.environ["FAULTS"])
RANK = []


def before(owner, name):
    def wrap(hook):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **named: (hook(*args), original(*args, **named))[1])

    return wrap


def is_faulty():
    return [FAULTS.get("rank", RANK[0])] == RANK


@before(shard, "serve")
def note_rank(job, *_):
    RANK.append(job.rank)
    if FAULTS.get("lose_gpu") and job.generation > 0:
        job.deployment.device, job.deployment.gpus = "cuda", torch.cuda.device_count() + 1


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
    if is_faulty() and "warm_up_raises" in FAULTS:
        raise RuntimeError(FAULTS["warm_up_raises"])


@before(Engine, "run")
def run(engine, step, *_):
    admitted = {token for entry in step.entries for token in entry.admission.tokens}
    if is_faulty() and FAULTS.get("crash_on_token") in admitted:
        ctypes.string_at(0)
    if is_faulty() and FAULTS.get("hang_on_token") in admitted:
        time.sleep(3600)
    if is_faulty() and FAULTS.get("raise_on_token") in admitted:
        raise ValueError("planted in a step")
