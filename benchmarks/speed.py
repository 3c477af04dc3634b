"""Shardline through HTTP beside llama.cpp, OpenVINO GenAI and transformers, interleaved on the same cores."""

import argparse
import json
import random
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers

import engines
import outside_tools
from limits import Limits
from random_models import CONVERTED, Arithmetic, the_1b_shape
from serving import smol_folder
from shardline.bench.client import words
from tables import spread, table
from workloads import WORKLOADS

HEADINGS = {"single": "One stream, tok/s", "batch": "16 streams, tok/s", "prefill": "1,024-token prefill, ms"}
SHARDLINE, TWO_SHARDS, GENERATE = "Shardline", "Shardline, 2 shards", "transformers"
SMOL, LARGER = "SmolLM2", "The 1B shape"
# What takes only a second is at the mercy of the machine's other users, so it is measured more often.
ROUND = {SMOL: ["single", "prefill", "batch", "single", "prefill"], LARGER: list(HEADINGS)}


@dataclass
class Result:
    weight_bytes: int
    perplexity: float | None = None
    figures: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def speed(self, workload: str) -> float:
        """Higher is better, whatever the workload's unit."""
        middle = statistics.median(self.figures[workload])
        return 1 / middle if workload == "prefill" else middle


def race(name: str, model: Path, bits: int, rounds: int, limits: Limits) -> dict[str, Result]:
    converted = CONVERTED / f"{model.name}-converted"
    starters = {
        SHARDLINE: engines.shardline(model, bits),
        **({TWO_SHARDS: engines.shardline(model, bits, shards=2)} if (name, bits) == (SMOL, 16) else {}),
        "llama.cpp": engines.llama_cpp(model, bits, converted),
        "OpenVINO": engines.openvino(model, bits, converted),
        **({GENERATE: engines.generate(model)} if bits == 16 else {}),
    }
    with ExitStack() as stack:
        running: dict[str, engines.Engine] = {
            engine_name: stack.enter_context(each) for engine_name, each in starters.items()
        }
        results = {engine_name: Result(engine.weight_bytes) for engine_name, engine in running.items()}
        for engine_name, engine in running.items():
            # Some peers compile for each shape that they meet.
            for count, length in ((1, 32), (16, 128), (1, 1024))[: 3 if engine_name == "OpenVINO" else 1]:
                engine.complete([words(random.Random(seed), length) for seed in range(count)], 2)
        for turn in range(rounds):
            print(f"{name} at {bits} bits: round {turn + 1} of {rounds}", flush=True)
            limits.measure()
            for place, workload in enumerate(ROUND[name]):
                # It is far behind, and slow to show it again.
                for engine_name in (
                    engine_name
                    for engine_name in running
                    if engine_name != GENERATE or workload not in results[engine_name].figures
                ):
                    measured = WORKLOADS[workload](
                        running[engine_name].complete, random.Random(f"{turn}/{place}")
                    )
                    results[engine_name].figures[workload].append(next(iter(measured.values())))
        ids = transformers.AutoTokenizer.from_pretrained(model).encode(engines.TEXT.read_text())
        for engine_name, engine in running.items():
            if name == SMOL and engine.score and engine_name != TWO_SHARDS:
                results[engine_name].perplexity = engines.perplexity(engine.score, ids)
    return results


def roofline_speeds(model: Arithmetic, bits: int, weight_bytes: int, limits: Limits) -> dict[str, float]:
    """Gives speeds as `Result.speed` counts them. Below 16 bits, matmuls run at the 8-bit peak."""

    def step(sequences: int, start: int, count: int) -> float:
        computing = sequences * model.matmuls(count) / limits.peak(bits < 16)
        computing += sequences * model.attention(start, count) / limits.peak(False)
        return max(computing, weight_bytes / limits.bandwidth)

    batch = step(16, 0, 128) + sum(step(16, start, 1) for start in range(128, 191))
    return {"single": 1 / step(1, 96, 1), "batch": 16 * 64 / batch, "prefill": 1e-3 / step(1, 0, 1024)}


def rows_of(model: Path, bits: int, results: dict[str, Result], limits: Limits) -> Iterator[list[str]]:
    for engine_name, result in results.items():
        perplexity = f"{result.perplexity:.2f}" if result.perplexity else ""
        figures = (spread(result.figures[workload]) for workload in HEADINGS)
        yield [str(bits), engine_name, *figures, f"{result.weight_bytes / 1e6:,.0f}", perplexity]
    shardline_result = results[SHARDLINE]
    for peer in ("llama.cpp", "OpenVINO"):
        ratios = (
            f"{shardline_result.speed(workload) / results[peer].speed(workload):.2f}x"
            for workload in HEADINGS
        )
        yield [str(bits), f"**Against {peer}**", *ratios, "", ""]
    roofline = roofline_speeds(Arithmetic.of(model), bits, shardline_result.weight_bytes, limits)
    yield [
        str(bits),
        "**Share of the limit**",
        *(f"{shardline_result.speed(each) / roofline[each]:.0%}" for each in HEADINGS),
        "",
        "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, nargs=2, default=[5, 3], metavar=("SMOL", "1B"), help="0 leaves it out"
    )
    parser.add_argument("--bits", type=int, nargs="+", default=[16, 8, 4], choices=[16, 8, 4])
    parser.add_argument("--report", type=Path, default=Path("bench-report"), help="the folder to write to")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments.report.mkdir(exist_ok=True)

    report, chart = "", dict[str, Any]()
    for (name, folder), rounds in zip(
        {SMOL: smol_folder, LARGER: the_1b_shape}.items(), arguments.rounds, strict=True
    ):
        if not rounds:
            continue
        model, limits = folder(), Limits()
        widths = {bits: race(name, model, bits, rounds, limits) for bits in arguments.bits}
        rows = [row for bits, results in widths.items() for row in rows_of(model, bits, results, limits)]
        report += f"\n{name}: medians of {rounds} rounds (and their range), on {limits}\n\n"
        report += table(["Bits", "", *HEADINGS.values(), "Weights, MB", "Perplexity"], rows)
        (arguments.report / "speed.md").write_text(report)
        chart[name] = {
            heading: {
                bits: {engine_name: each.figures[workload] for engine_name, each in results.items()}
                for bits, results in widths.items()
            }
            for workload, heading in HEADINGS.items()
        }
    print(report)
    draw = [outside_tools.python_environment("chart", "matplotlib") / "python", engines.SCRIPTS / "chart.py"]
    subprocess.run([*draw, arguments.report / "speed.png"], input=json.dumps(chart), text=True, check=True)
    print(f"The table and the chart are in `{arguments.report}`")


if __name__ == "__main__":
    main()
