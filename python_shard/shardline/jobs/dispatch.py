"""The jobs that need torch, and how their failures are told."""

import errno
import traceback

import torch

from shardline.distributed.collectives import CollectiveError
from shardline.jobs import shard_job
from shardline.jobs.channel import Channel
from shardline.memory import host
from shardline.probe import findings, identity
from shardline.problems import Problem, sendable
from shardline.proto import control_pb2 as control

# torch raises these as a plain RuntimeError.
FAILED_ALLOCATIONS = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
MEMORY_HINT = "Free some memory, or set `--max-cpu-memory` or `--max-gpu-memory` to what is really free"

# Whichever process imports the jobs has just imported torch.
host.unmap_torchs_code()


def do(job: control.Job, channel: Channel, inherited: int | None) -> int:
    try:
        if job.HasField("shard"):
            shard_job.serve(job.shard, channel, inherited)
        elif job.HasField("probe"):
            channel.send(control.Report(findings=findings.examine(job.probe, host.resting_bytes())))
        elif job.HasField("identify"):
            channel.send(control.Report(findings=identity.describe(job.identify)))
        else:
            # Only this job needs an HTTP client.
            from shardline.weights.sources import download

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
        fault.cause = f"out of memory: {fault.cause}"
        fault.hint = MEMORY_HINT
    return fault


def _is_failed_allocation(error: Exception) -> bool:
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or any(sign in str(error) for sign in FAILED_ALLOCATIONS)
    )
