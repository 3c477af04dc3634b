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
from random_models import CONVERTED, Arithmetic
from serving import SMOL, SMOL_LARGE, smol_folder
from shardline.bench.client import words
from tables import spread, table
from workloads import WORKLOADS

HEADINGS = {
    "single": "One stream, tok/s",
    "batch": "16 streams, tok/s",
    "prefill": "1,024-token prefill, ms",
    "long": "After 4,096 tokens, tok/s",
}
SHARDLINE, TWO_SHARDS, GENERATE = "Shardline", "Shardline, 2 shards", "transformers"
# With these, each engine has its own weights of so many bits, and llama.cpp's are of this type. Any other
# weights are one GGUF file, which Shardline and llama.cpp both serve.
OWN_WEIGHTS = {"bf16": (16, "BF16"), "int8": (8, "Q8_0"), "int4": (4, "Q4_0")}
WEIGHTS = {
    SMOL: [*OWN_WEIGHTS, "Q8_0"],
    SMOL_LARGE: ["bf16", "Q8_0", "Q4_K_M", "IQ4_XS", "IQ3_M", "Q2_K"],
}
# What takes only a second is at the mercy of the machine's other users, so it is measured more often.
ROUND = {
    SMOL: ["single", "prefill", "batch", "single", "prefill"],
    SMOL_LARGE: ["single", "batch", "single", "prefill", "single"],
}
# A long context takes minutes to fill, so only these have that workload.
WITH_LONG_CONTEXT = {(SMOL, "Q8_0"), (SMOL_LARGE, "Q4_K_M")}


@dataclass
class Result:
    weight_bytes: int
    perplexity: float | None = None
    figures: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def speed(self, workload: str) -> float:
        """Higher is better, whatever the workload's unit."""
        middle = statistics.median(self.figures[workload])
        return 1 / middle if workload == "prefill" else middle


def starters_of(name: str, model: Path, weights: str) -> dict[str, Any]:
    converted = CONVERTED / f"{model.name}-converted"
    if weights not in OWN_WEIGHTS:
        return {
            SHARDLINE: engines.shardline(engines.gguf_file(model, weights, converted)),
            "llama.cpp": engines.llama_cpp(model, weights, converted),
        }
    bits, ggml_type = OWN_WEIGHTS[weights]
    return {
        SHARDLINE: engines.shardline(model, bits),
        **({TWO_SHARDS: engines.shardline(model, bits, shards=2)} if (name, bits) == (SMOL, 16) else {}),
        "llama.cpp": engines.llama_cpp(model, ggml_type, converted),
        "OpenVINO": engines.openvino(model, bits, converted),
        **({GENERATE: engines.generate(model)} if bits == 16 else {}),
    }


def race(
    name: str, model: Path, weights: str, rounds: int, limits: Limits, is_brief: bool
) -> dict[str, Result]:
    starters = starters_of(name, model, weights)
    has_long = (name, weights) in WITH_LONG_CONTEXT and not (is_brief and name == SMOL_LARGE)
    workloads = [*ROUND[name], "long"] if has_long else ROUND[name]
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
            print(f"{name} as {weights}: round {turn + 1} of {rounds}", flush=True)
            limits.measure()
            for place, workload in enumerate(workloads):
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
            if engine.score and engine_name != TWO_SHARDS and not is_brief:
                results[engine_name].perplexity = engines.perplexity(engine.score, ids)
    return results


def roofline_speeds(
    model: Arithmetic, is_quantized: bool, weight_bytes: int, limits: Limits
) -> dict[str, float]:
    """Gives speeds as `Result.speed` counts them. Quantized matmuls run at the 8-bit peak."""

    def step(sequences: int, start: int, count: int) -> float:
        computing = sequences * model.matmuls(count) / limits.peak(is_quantized)
        computing += sequences * model.attention(start, count) / limits.peak(False)
        return max(computing, (weight_bytes + sequences * start * model.cache_bytes) / limits.bandwidth)

    batch = step(16, 0, 128) + sum(step(16, start, 1) for start in range(128, 191))
    return {
        "single": 1 / step(1, 96, 1),
        "batch": 16 * 64 / batch,
        "prefill": 1e-3 / step(1, 0, 1024),
        "long": 1 / step(1, 4128, 1),
    }


def rows_of(model: Path, weights: str, results: dict[str, Result], limits: Limits) -> Iterator[list[str]]:
    ours = results[SHARDLINE]

    def row(label: str, cells: dict[str, str], *last: str) -> list[str]:
        return [weights, label, *(cells.get(workload, "") for workload in HEADINGS), *(last or ("", ""))]

    for engine_name, result in results.items():
        perplexity = f"{result.perplexity:.2f}" if result.perplexity else ""
        figures = {workload: spread(each) for workload, each in result.figures.items()}
        yield row(engine_name, figures, f"{result.weight_bytes / 1e6:,.0f}", perplexity)
    for peer in (peer for peer in ("llama.cpp", "OpenVINO") if peer in results):
        ratios = {each: f"{ours.speed(each) / results[peer].speed(each):.2f}x" for each in ours.figures}
        yield row(f"**Against {peer}**", ratios)
    roofline = roofline_speeds(Arithmetic.of(model), weights != "bf16", ours.weight_bytes, limits)
    yield row(
        "**Share of the limit**", {each: f"{ours.speed(each) / roofline[each]:.0%}" for each in ours.figures}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, nargs=2, default=[5, 3], metavar=("135M", "1.7B"), help="0 leaves it out"
    )
    parser.add_argument(
        "--weights", nargs="+", help=f"{', '.join(OWN_WEIGHTS)}, or a type of `llama-quantize`"
    )
    parser.add_argument(
        "--brief", action="store_true", help="leave out perplexity, and the 1.7B's long context"
    )
    parser.add_argument("--report", type=Path, default=Path("bench-report"), help="the folder to write to")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments.report.mkdir(exist_ok=True)

    report, chart = "", dict[str, Any]()
    for name, rounds in zip(WEIGHTS, arguments.rounds, strict=True):
        if not rounds:
            continue
        model, limits = smol_folder(name), Limits()
        races = {
            each: race(name, model, each, rounds, limits, arguments.brief)
            for each in arguments.weights or WEIGHTS[name]
        }
        rows = [row for weights, results in races.items() for row in rows_of(model, weights, results, limits)]
        report += f"\n{name}: medians of {rounds} rounds (and their range), on {limits}\n\n"
        report += table(["Weights", "", *HEADINGS.values(), "Weights, MB", "Perplexity"], rows)
        (arguments.report / "speed.md").write_text(report)
        chart[name.partition("/")[2]] = {
            heading: {
                weights: {engine_name: each.figures[workload] for engine_name, each in results.items()}
                for weights, results in races.items()
                if workload in results[SHARDLINE].figures
            }
            for workload, heading in HEADINGS.items()
        }
    print(report)
    draw = [outside_tools.python_environment("chart", "matplotlib") / "python", engines.SCRIPTS / "chart.py"]
    subprocess.run([*draw, arguments.report / "speed.png"], input=json.dumps(chart), text=True, check=True)
    print(f"The table and the chart are in `{arguments.report}`")


if __name__ == "__main__":
    main()
