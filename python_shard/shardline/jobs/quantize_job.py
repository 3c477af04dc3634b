"""The job of `shardline quantize`. It imports torch itself, since torch reads its variables on import."""

import errno
import gc
import os
import signal

from shardline.jobs.channel import Channel
from shardline.memory import host
from shardline.problems import Problem, problem_message, sendable
from shardline.proto import control_pb2 as control

RESUME_HINT = "The same command continues from the last saved block"
MAX_DETAILS = 20


def do(options: control.QuantizeJob, channel: Channel, stdin: int | None) -> int:
    """`stdin` is the launcher's, unless that is a terminal."""
    if stdin is not None:
        os.dup2(stdin, 0)
    # This process's part of the sum covers the fork parent's growth as their shared pages are copied.
    other_bytes = host.resting_bytes()
    _set_thread_variables()
    from shardline.jobs.dispatch import describe
    from shardline.quantize.job import Job, Refused

    # Collections then skip all that was imported.
    gc.freeze()
    try:
        # The job unwinds, and so removes its scratch files.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        for line in Job(options, channel, other_bytes).run():
            channel.send(control.Report(result_line=sendable(line)))
        return 0
    except KeyboardInterrupt:
        fault = control.Fault(cause="it was interrupted", hint=RESUME_HINT)
    except Refused as refused:
        fault = _fault_of(refused.problems)
    except Problem as problem:
        fault = _fault_of([problem_message(problem)])
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = f"the disk of `{options.out}` is full" if is_full else str(error)
        fault = control.Fault(cause=sendable(cause), hint=RESUME_HINT)
    except Exception as error:
        fault = describe(error)
    channel.send(control.Report(fault=fault))
    return 1


def _set_thread_variables() -> None:
    # torch's threads and the kernels' take turns, so neither may spin on the other's cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # torch, numpy and the tokenizer would size their pools by the host's cores, whatever the CPU quota.
    os.environ.setdefault("OMP_NUM_THREADS", str(host.cores()))
    os.environ.setdefault("RAYON_NUM_THREADS", str(host.cores()))
    # The launcher sets this to 1 for a fork parent that imports numpy. Without it, `OMP_NUM_THREADS` holds.
    os.environ.pop("OPENBLAS_NUM_THREADS", None)


def _fault_of(problems: list[control.Problem]) -> control.Fault:
    first, *others = problems
    more = f" (and {len(others)} more; `shardline check` lists all)" if others else ""
    details = [problem.message for problem in others[:MAX_DETAILS]]
    return control.Fault(cause=first.message + more, hint=first.hint, kind=first.kind, details=details)
