"""The launcher runs this in its own place, with the options as one JSON argument."""

import errno
import gc
import json
import os
import signal
import sys

from shardline.memory import host

# torch's threads and the kernels' take turns, so neither may spin on the other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# torch, numpy and the tokenizer would size their pools by the host's cores, whatever the CPU quota.
os.environ.setdefault("OMP_NUM_THREADS", str(host.cores()))
os.environ.setdefault("RAYON_NUM_THREADS", str(host.cores()))

from shardline.jobs.dispatch import describe
from shardline.problems import Problem
from shardline.quantize.console import Console
from shardline.quantize.job import Job, Refused
from shardline.quantize.options import Options

FAILED = "QuantizeFailed"
RESUME_HINT = "The same command continues from the last saved block"
MAX_DETAILS = 20


def main() -> int:
    options = Options(**json.loads(sys.argv[1]))
    console = Console(options.json_output, options.logger_level.upper())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Collections then skip all that was imported.
    gc.freeze()
    try:
        Job(options, console).run()
        return 0
    except KeyboardInterrupt:
        console.fail(FAILED, "it was interrupted", RESUME_HINT)
    except Refused as refused:
        first, *others = refused.problems
        details = "\n".join(problem.message for problem in others[:MAX_DETAILS])
        more = f" (and {len(others)} more; `shardline check` lists all)" if others else ""
        console.fail(
            "DownloadError" if first.kind == "download" else FAILED, first.message + more, first.hint, details
        )
    except Problem as problem:
        console.fail("DownloadError" if problem.kind == "download" else FAILED, problem.message, problem.hint)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        console.fail(FAILED, f"the disk of `{options.out}` is full" if is_full else str(error), RESUME_HINT)
    except Exception as error:
        fault = describe(error)
        console.fail(FAILED, fault.cause, fault.hint, fault.traceback)
    return 1


if __name__ == "__main__":
    sys.exit(main())
