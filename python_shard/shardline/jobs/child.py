"""The life of a forked child: tie itself to its parent, and do one job. torch may not be imported yet."""

import ctypes
import faulthandler
import os
import signal
import traceback
from pathlib import Path
from typing import NoReturn

from shardline import pinned
from shardline.jobs.channel import Channel
from shardline.problems import Problem, problem_message
from shardline.proto import control_pb2 as control
from shardline.weights.sources.files import is_hub_id

PR_SET_PDEATHSIG = 1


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
    pinned.use(job.pinned_files)
    _leave_deleted_folder()
    if job.HasField("look_up"):
        channel.send(control.Report(findings=control.Findings(listing=_look_up(job.look_up))))
        return 0
    if job.HasField("quantize"):
        from shardline.jobs import quantize_job

        return quantize_job.do(job.quantize, channel, inherited)
    from shardline.jobs import dispatch

    return dispatch.do(job, channel, inherited)


def _leave_deleted_folder() -> None:
    """Libraries fail where the working directory has been removed, as by the next deployment."""
    try:
        Path.cwd()
    except FileNotFoundError:
        os.chdir("/")


def _look_up(source: control.ModelSource) -> control.HubListing | None:
    if not is_hub_id(source.model_id):
        return None
    from shardline.weights.sources.hub import HubModel

    try:
        return HubModel(source).listing
    except Problem as problem:
        # The probe reports it with all the others.
        return control.HubListing(problem=problem_message(problem))
