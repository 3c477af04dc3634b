"""Tests and times the GPU path, and writes one report.

It unpacks `gpu-bundle/` beside the host's own torch, so it needs no pip, Rust or network.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UNITS, SERVED = "python_shard/tests", "integration-tests"
# A file's tests belong to its part, but for those that another part names. The most informative come first.
TESTS = {
    "kernels": [f"{UNITS}/test_{name}.py" for name in ("triton_ops", "upload", "outside_kernels")],
    "graphs": [
        f"{UNITS}/test_triton_steps.py",
        f"{UNITS}/test_drafts.py::test_every_back_end_samples_what_it_would_without_drafts",
        f"{UNITS}/test_verifying.py",
        f"{SERVED}/test_triton.py::test_graphs_give_what_eager_steps_do",
    ],
    "models": [f"{UNITS}/test_triton_models.py"],
    "serving": [f"{SERVED}/test_{name}.py" for name in ("triton", "stepping_down", "tiny_models")],
    "ranks": [
        f"{SERVED}/test_triton.py::test_two_ranks_over_nccl_on_one_card",
        f"{SERVED}/test_triton.py::test_two_shards_match_transformers_in_float32",
        f"{UNITS}/test_triton_steps.py::test_a_cuda_graph_holds_the_collective",
    ],
    "recovery": [
        f"{SERVED}/test_triton.py::test_no_token_is_lost_or_repeated_when_a_rank_dies_or_freezes",
        f"{SERVED}/test_tiny_models.py::test_no_token_is_lost_or_repeated_through_preemption_and_a_crash",
    ],
    "offload": [
        f"{UNITS}/test_offload.py::test_the_tiers_beside_a_gpu",
        f"{UNITS}/test_offload.py::test_experts_on_the_cpu_match_and_no_decode_step_moves_their_weights",
        f"{UNITS}/test_quantizer.py::test_spilling_everything_changes_no_byte",
        f"{UNITS}/test_quantizer.py::test_each_width_of_code_reads_back",
        f"{UNITS}/test_quantizer.py::test_what_is_written_computes_what_calibration_saw[mixtral-awq]",
    ],
}
PARTS = ["selftest", *TESTS, "timings"]
# A worker's servers may have six shards, each with a CUDA context.
WORKER_BYTES = 5 << 30
# On a card, a test that takes longer than this hangs.
MAX_TEST_SECONDS = 180
PASSED, FAILED, UNFINISHED = "passed", "FAILED", "unfinished"


class Report:
    """It is written anew with each result, so a run that is cut short loses none."""

    def __init__(self, path: Path, machine: str) -> None:
        self._path = path
        self._machine = machine
        # Parts that do not run this time keep what they said.
        earlier = path.read_text() if path.exists() else ""
        sections = re.findall(r"^(## (\w+): .*?)(?=^## |\Z)", earlier, re.MULTILINE | re.DOTALL)
        self._sections = {part: text.strip() for text, part in sections}
        self.states: dict[str, str] = {}

    def set(self, part: str, state: str, lines: Sequence[str]) -> None:
        self.states[part] = state
        self._sections[part] = "\n".join([f"## {part}: {state}\n", f"{self._machine}\n", *lines]).strip()
        sections = (self._sections.get(part, f"## {part}: not run") for part in PARTS)
        unfinished = self._path.with_name(f".{self._path.name}")
        unfinished.write_text("\n\n".join(["# GPU check", *sections]) + "\n")
        unfinished.replace(self._path)


def unpack(wheels: Sequence[Path], site: Path, device: str) -> dict[str, str]:
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    (binary,) = site.glob("shardline-*.data/scripts/shardline")
    binary.chmod(0o755)
    paths = [str(site), str(ROOT / "testing"), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "SHARDLINE_PYTHON": sys.executable,
        "SHARDLINE_TEST_BINARY": str(binary),
        "SHARDLINE_TEST_DEVICE": device,
        "HF_HUB_OFFLINE": "1",
        # The host's own plugins are none of our business.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def part_of(test: str) -> str:
    owners = {name: part for part, names in TESTS.items() for name in names}
    return owners.get(test) or owners.get(test.partition("[")[0]) or owners[test.partition("::")[0]]


def run_program(part: str, command: Sequence[str], environment: Mapping[str, str], report: Report) -> None:
    """What the program prints is the part's section."""
    lines: list[str] = []
    report.set(part, UNFINISHED, lines)
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as program:
        for line in program.stdout or ():
            print(line, end="", flush=True)
            # Its headings go below the report's own.
            lines.append(re.sub(r"^#+ ", "### ", line.rstrip()))
            report.set(part, UNFINISHED, lines)
    report.set(part, FAILED if program.returncode else PASSED, lines)


def selection_of(parts: Sequence[str]) -> list[str]:
    """Gives pytest's arguments for these parts' tests."""
    wanted = [name for part in parts for name in TESTS[part]]
    names = [name for name in wanted if "::" not in name or name.partition("::")[0] not in wanted]
    others = [name for part in TESTS if part not in parts for name in TESTS[part] if "::" in name]
    return [*names, *(f"--deselect={name}" for name in others)]


def run_tests(
    parts: Sequence[str], options: Sequence[str], environment: Mapping[str, str], report: Report
) -> None:
    """All parts share one pool of workers, since most of the time goes to compiling kernels."""
    outcomes: dict[str, dict[str, tuple[str, str]]] = {part: {} for part in parts}

    def write(part: str, state: str) -> None:
        counts = Counter(outcome for outcome, _ in outcomes[part].values())
        total = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "No tests"
        notes = [
            f"- {outcome}: `{test.partition('::')[2]}`: {reason}"
            for test, (outcome, reason) in outcomes[part].items()
            if outcome != "passed"
        ]
        report.set(part, FAILED if counts["failed"] else state, [f"{total}.\n", *notes])

    for part in parts:
        write(part, UNFINISHED)
    plugins = ("pytest_timeout", "xdist.plugin", "no:cacheprovider", "result_lines")
    command = [sys.executable, "-m", "pytest", *(f"-p{plugin}" for plugin in plugins), "-q", "--tb=short"]
    reader, writer = os.pipe()
    command += [f"--result-lines={writer}", *options, *selection_of(parts)]
    one_thread = {**environment, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=one_thread, pass_fds=[writer]) as pytest:
        os.close(writer)
        with os.fdopen(reader) as results:
            for test, outcome, reason in map(json.loads, results):
                part = part_of(test)
                if outcomes[part].get(test, ("", ""))[0] != "failed":
                    outcomes[part][test] = (outcome, reason)
                write(part, UNFINISHED)
    has_failure = FAILED in map(report.states.get, parts)
    has_ended_well = pytest.returncode == int(has_failure)
    for part in parts:
        write(
            part, PASSED if has_ended_well else f"{UNFINISHED}, since pytest exited with {pytest.returncode}"
        )


def main() -> int | str:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, interpreted"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--stages", nargs="+", help="only these of `shardline selftest`")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    parser.add_argument(
        "--workers", type=int, help="for the tests; by default as many as cores and memory allow"
    )
    arguments, more = parser.parse_known_args()
    wheels = sorted((ROOT / "gpu-bundle").glob("*.whl"))
    if not wheels:
        return "There is no `gpu-bundle/`: run `make gpu-bundle` where there is a network, and copy it here."
    import torch

    workers = len(os.sched_getaffinity(0))
    cards = "Triton's interpreter, and no GPU"
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            return (
                f"torch {torch.__version__} sees no GPU. `make gpu-check DEVICE=cpu` rehearses without one."
            )
        found = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        if found[0].major < 8:
            return f"Triton's kernels need a card of sm_80 or later, and this is a {found[0].name}."
        workers = max(1, min(workers, found[0].total_memory // WORKER_BYTES))
        cards = " and ".join(card.name for card in found)
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "triton", "transformers"))
    machine = f"{time.strftime('%Y-%m-%d')}, on {cards}, with Python {platform.python_version()}, {versions}."
    print(machine, flush=True)

    began, report = time.monotonic(), Report(arguments.report, machine)
    is_gpu = arguments.device == "cuda"
    with tempfile.TemporaryDirectory() as site:
        environment = unpack(wheels, Path(site), arguments.device)
        if "selftest" in arguments.parts:
            command = [environment["SHARDLINE_TEST_BINARY"], "selftest", "--device", arguments.device]
            command += [] if is_gpu else ["--kernels", "triton"]
            command += ["--stages", *arguments.stages] if arguments.stages else []
            run_program("selftest", command, environment, report)
        if parts := [part for part in TESTS if part in arguments.parts]:
            # Each worker takes one test at a time, so that they run in order.
            options = [f"--numprocesses={arguments.workers or workers}", "--dist=load", "--maxschedchunk=1"]
            options += [f"--timeout={MAX_TEST_SECONDS}"] if is_gpu else []
            run_tests(parts, [*options, *more], environment, report)
        if "timings" in arguments.parts:
            run_program("timings", [sys.executable, "scripts/gpu_timings.py"], environment, report)
    print("", *(f"{part}: {state}" for part, state in report.states.items()), sep="\n")
    print(f"Written to {arguments.report} after {time.monotonic() - began:.0f} s.")
    return 0 if set(report.states.values()) == {PASSED} else 1


if __name__ == "__main__":
    sys.exit(main())
