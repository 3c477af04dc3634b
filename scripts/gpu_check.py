"""Tests and times the GPU path, and writes one report.

It unpacks `gpu-bundle/` beside the host's own torch, so it needs no pip, Rust or network.
"""

import argparse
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
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
UNITS, SERVED = "python_shard/tests", "integration-tests"
# A file's tests belong to its part, but for those that another part names. The longest come first.
TESTS = {
    "recovery": [
        f"{SERVED}/test_triton.py::test_no_token_is_lost_or_repeated_when_a_rank_dies_or_freezes",
        f"{SERVED}/test_tiny_models.py::test_no_token_is_lost_or_repeated_through_preemption_and_a_crash",
    ],
    "ranks": [
        f"{SERVED}/test_triton.py::test_two_ranks_over_nccl_on_one_card",
        f"{SERVED}/test_triton.py::test_two_shards_match_transformers_in_float32",
        f"{UNITS}/test_triton_steps.py::test_a_cuda_graph_holds_the_collective",
    ],
    "serving": [f"{SERVED}/test_triton.py", f"{SERVED}/test_tiny_models.py"],
    "graphs": [
        f"{SERVED}/test_triton.py::test_graphs_give_what_eager_steps_do",
        f"{UNITS}/test_triton_steps.py",
    ],
    "offload": [
        f"{UNITS}/test_offload.py::test_the_tiers_beside_a_gpu",
        f"{UNITS}/test_quantizer.py::test_spilling_everything_changes_no_byte",
        f"{UNITS}/test_quantizer.py::test_each_width_of_code_reads_back",
        f"{UNITS}/test_quantizer.py::test_what_is_written_computes_what_calibration_saw[mixtral-awq]",
    ],
    "models": [f"{UNITS}/test_triton_models.py"],
    "kernels": [f"{UNITS}/test_triton_ops.py"],
}
PARTS = [*TESTS, "timings"]
# A worker's servers may have six shards, each with a CUDA context.
WORKER_BYTES = 5 << 30
# Each section says whether its part passed, and what to say of it.
Sections = dict[str, tuple[bool, str]]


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


def run_tests(
    parts: Sequence[str], workers: int, more: Sequence[str], environment: Mapping[str, str]
) -> Sections:
    """All parts share one pool of workers, since most of the time goes to compiling kernels."""
    wanted = [name for part in TESTS if part in parts for name in TESTS[part]]
    files = list(dict.fromkeys(name.partition("::")[0] for name in wanted))
    names = [name for name in wanted if name in files or name.partition("::")[0] not in wanted]
    others = [name for part in TESTS if part not in parts for name in TESTS[part] if "::" in name]
    with tempfile.NamedTemporaryFile(suffix=".xml") as results:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "pytest_timeout",
            "-p",
            "xdist.plugin",
            "-p",
            "no:cacheprovider",
        ]
        command += [
            "-q",
            "--tb=short",
            f"--numprocesses={workers}",
            "--dist=worksteal",
            f"--junitxml={results.name}",
        ]
        command += [*names, *(f"--deselect={name}" for name in others), *more]
        status = subprocess.run(command, cwd=ROOT, env={**environment, "OMP_NUM_THREADS": "1"}).returncode
        cases = list(ElementTree.parse(results.name).iter("testcase")) if status in (0, 1) else []
    if not cases or not all(case.get("classname") for case in cases):
        return dict.fromkeys(parts, (False, f"pytest could not run the tests: its status was {status}."))
    counts: dict[str, Counter[str]] = {part: Counter() for part in parts}
    notes: dict[str, list[str]] = {part: [] for part in parts}
    for case in cases:
        test = f"{case.attrib['classname'].replace('.', '/')}.py::{case.attrib['name']}"
        ending = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        outcome = "passed" if ending is None else "skipped" if ending.tag == "skipped" else "failed"
        counts[part_of(test)][outcome] += 1
        if ending is not None:
            reason = ending.get("message", "").partition("\n")[0][:200]
            notes[part_of(test)].append(f"- {outcome}: `{case.attrib['name']}`: {reason}")
    totals = {
        part: ", ".join(f"{count} {outcome}" for outcome, count in counts[part].items()) for part in parts
    }
    return {
        part: (not counts[part]["failed"], "\n".join([f"{totals[part] or 'No tests'}.\n", *notes[part]]))
        for part in parts
    }


def run_timings(environment: Mapping[str, str]) -> Sections:
    with tempfile.NamedTemporaryFile("r") as tables:
        command = [sys.executable, "scripts/gpu_timings.py", tables.name]
        status = subprocess.run(command, cwd=ROOT, env=environment).returncode
        return {"timings": (status == 0, tables.read())}


def write_report(path: Path, sections: Sections, machine: str) -> None:
    """Parts that did not run this time keep what they said."""
    known = re.findall(r"^(## (\w+): .*?)(?=^## |\Z)", path.read_text() if path.exists() else "", re.M | re.S)
    texts = {part: text.strip() for text, part in known}
    for part, (passed, text) in sections.items():
        texts[part] = f"## {part}: {'passed' if passed else 'FAILED'}\n\n{machine}\n\n{text.strip()}"
    path.write_text(
        "\n\n".join(["# GPU check", *(texts.get(part, f"## {part}: not run") for part in PARTS)]) + "\n"
    )


def main() -> int | str:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, interpreted"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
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

    began, sections = time.monotonic(), Sections()
    with tempfile.TemporaryDirectory() as site:
        environment = unpack(wheels, Path(site), arguments.device)
        if parts := [part for part in TESTS if part in arguments.parts]:
            sections |= run_tests(parts, arguments.workers or workers, more, environment)
            # A run that is cut short then still leaves this much.
            write_report(arguments.report, sections, machine)
        if "timings" in arguments.parts:
            sections |= run_timings(environment)
            write_report(arguments.report, sections, machine)
    print("", arguments.report.read_text(), sep="\n")
    print(f"Written to {arguments.report} after {time.monotonic() - began:.0f} s.")
    return 0 if all(passed for passed, _ in sections.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
