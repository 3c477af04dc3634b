"""The command line, and the report."""

import argparse
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from shardline.backends.registry import BACKENDS
from shardline.selftest.host import Host, find_host
from shardline.selftest.process import run_in_process
from shardline.selftest.stages import STAGES

FINDING_HOST_SECONDS = 120


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="shardline selftest",
        description="Checks and times this host's kernels in stages, with no model or network. Attach its "
        "report to a bug. The exit status is 0 if every stage passes, and else 1.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--device", choices=["auto", "cuda", "cpu"], default="auto", help="cuda is the first visible GPU"
    )
    parser.add_argument("--kernels", choices=["auto", *BACKENDS], default="auto", help="as for serving")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the report here too, line by line")
    parser.add_argument(
        "--stages",
        nargs="+",
        choices=STAGES,
        default=list(STAGES),
        metavar="STAGE",
        help=f"only these, of: {', '.join(STAGES)}",
    )
    parser.add_argument(
        "--deadline", type=float, metavar="SECONDS", help="for each stage, in place of its own"
    )
    arguments = parser.parse_args()
    if arguments.deadline is not None and not 0 < arguments.deadline <= 86400:
        parser.error("`--deadline` must be above 0, and at most 86400")
    return arguments


def main() -> int | str:
    arguments = parse()
    with ExitStack() as files:
        try:
            copies = [files.enter_context(arguments.report.open("w"))] if arguments.report else []
        except OSError as error:
            return f"Error: the report cannot be written to `{arguments.report}`: {error.strerror}"

        def say(line: str) -> None:
            """A run that is cut short keeps all that it has found."""
            for file in (*copies, sys.stdout):
                print(line, file=file, flush=True)

        def list_item(line: str) -> None:
            say(f"- {line}")

        say("# Shardline selftest\n")
        device, kernels = ("" if each == "auto" else each for each in (arguments.device, arguments.kernels))
        host, failure = run_in_process(
            lambda say: find_host(device, kernels, say), list_item, FINDING_HOST_SECONDS
        )
        if not isinstance(host, Host):
            say(f"FAILED: {failure}")
            return 1
        failed = []
        chosen = [stage for name, stage in STAGES.items() if name in arguments.stages]
        for stage in chosen:
            say(f"\n## {stage.name}: {stage.subject}\n")
            began = time.monotonic()
            _, failure = run_in_process(stage.on(host), list_item, arguments.deadline or stage.seconds)
            seconds = time.monotonic() - began
            list_item(f"FAILED after {seconds:.0f} s: {failure}" if failure else f"Passed in {seconds:.0f} s")
            if failure:
                failed.append(stage.name)
        verdict = f"FAILED: {', '.join(failed)}" if failed else "Passed"
        say(f"\n{verdict} ({len(chosen) - len(failed)} of {len(chosen)} stages passed)")
    return int(bool(failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted")
