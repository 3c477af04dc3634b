"""The life of a forked child: tie itself to its parent, do one job, and say why if it fails."""

import ctypes
import errno
import faulthandler
import os
import signal
import traceback
from typing import NoReturn

import torch

from shardline import shard
from shardline.ops.collective import CollectiveError
from shardline.probe import findings, host, identity
from shardline.problems import Problem
from shardline.process.channel import Channel, sendable
from shardline.proto import control_pb2 as control

PR_SET_PDEATHSIG = 1
# torch raises these as a plain RuntimeError.
FAILED_ALLOCATIONS = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
MEMORY_HINT = "Free some memory, or set `--max-cpu-memory` or `--max-gpu-memory` to what is really free"


def run(parent: int, descriptors: list[int]) -> NoReturn:
    status = 1
    try:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        # The parent may have died before the request took effect.
        if os.getppid() == parent:
            status = _work(*descriptors)
    except BaseException:
        traceback.print_exc()
    finally:
        # Never return into the parent's loop, nor wait for gRPC's or NCCL's threads.
        os._exit(status)


def _work(channel_descriptor: int, output: int, inherited: int | None = None) -> int:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(all_threads=False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    channel = Channel(channel_descriptor)
    channel.forward_logs()
    job = channel.receive_job()
    try:
        if job.HasField("shard"):
            shard.serve(job.shard, channel, inherited)
        elif job.HasField("probe"):
            channel.send(control.Report(findings=findings.examine(job.probe, host.resting_bytes())))
        elif job.HasField("identify"):
            channel.send(control.Report(findings=control.Findings(identity=identity.describe(job.identify))))
        else:
            # Only this job needs an HTTP client.
            from shardline.weights import download

            download.fetch_weights(job.download, channel.transfer)
    except Exception as error:
        channel.send(control.Report(fault=describe(error)))
        return 1
    return 0


def describe(error: Exception) -> control.Fault:
    if isinstance(error, Problem):
        return control.Fault(cause=sendable(error.message), hint=sendable(error.hint), permanent=True)
    fault = control.Fault(
        cause=sendable(f"{type(error).__name__}: {error}"),
        traceback=sendable("".join(traceback.format_exception(error))),
        knock_on=isinstance(error, CollectiveError),
    )
    if _is_failed_allocation(error):
        fault.cause, fault.hint = f"out of memory: {fault.cause}", MEMORY_HINT
    return fault


def _is_failed_allocation(error: Exception) -> bool:
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or any(sign in str(error) for sign in FAILED_ALLOCATIONS)
    )
