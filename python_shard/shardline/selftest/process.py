"""Runs a stage in a process of its own, so that a crash, a spoilt CUDA context or a hang ends only it."""

import faulthandler
import math
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from loguru import logger

from shardline.problems import Problem

Say = Callable[[str], None]


class Ending(NamedTuple):
    result: object
    # This is empty if the work succeeded.
    failure: str


class StageFailure(Exception):
    """A check has found something wrong."""


def run_in_process(work: Callable[[Say], object], say: Say, seconds: float) -> Ending:
    """This process must not have opened CUDA or computed with torch, since the child is forked."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(work, sender, seconds))
    child.start()
    sender.close()
    deadline = time.monotonic() + seconds
    try:
        while receiver.poll(max(0, deadline - time.monotonic())):
            message = receiver.recv()
            if isinstance(message, Ending):
                return message
            say(message)
        return Ending(None, f"it had not ended after {seconds:g} s; `--deadline` allows more")
    except EOFError:
        child.join()
        status = child.exitcode or 0
        return Ending(
            None,
            f"it was killed by {signal.Signals(-status).name}" if status < 0 else f"it exited with {status}",
        )
    finally:
        child.kill()
        child.join()
        receiver.close()


def _work(work: Callable[[Say], object], sender: Connection, seconds: float) -> NoReturn:
    # This ends the stage even if the command itself is killed.
    signal.alarm(math.ceil(seconds) + 5)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable()
    logger.remove()
    logger.add(lambda message: sender.send(message.record["message"]), level="INFO")
    try:
        sender.send(Ending(work(sender.send), ""))
    except Problem as problem:
        sender.send(Ending(None, ". ".join(filter(None, [problem.message, problem.hint]))))
    except StageFailure as failure:
        sender.send(Ending(None, str(failure)))
    except Exception as error:
        sender.send(Ending(None, f"{type(error).__name__}\n\n```text\n{traceback.format_exc()}```"))
    # NCCL's and CUDA's own teardown can hang.
    os._exit(0)
