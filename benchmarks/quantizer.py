"""`shardline quantize`: SmolLM2 beside GPTQModel, and a 4 GB model in 1536 MiB that is killed on the way."""

import argparse
import filecmp
import json
import os
import random
import subprocess
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import transformers
from huggingface_hub import snapshot_download

from engines import TEXT, WINDOW_TOKENS
from outside_tools import peer_python
from quantized import perplexities
from random_models import save_4gb_falcon
from serving import BINARY, SMOL, cpu_name, post, serving
from watching import watch

SAMPLES, GROUP_SIZE = 32, 64


def beside_gptqmodel(folder: Path, calibration: Path, methods: list[str]) -> None:
    source = snapshot_download(
        SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids, used = tokenizer.encode(calibration.read_text()), SAMPLES * WINDOW_TOKENS
    samples = [ids[first : first + WINDOW_TOKENS] for first in range(0, used, WINDOW_TOKENS)]
    (folder / "samples.json").write_text(json.dumps(samples))
    texts = [ids[used:], tokenizer.encode(TEXT.read_text())]

    def row(name: str, model: object, cost: str) -> None:
        held_out, other = perplexities(texts, str(model), "--dtype", "float32")
        print(f"| {name} | {cost} | {held_out:.2f} | {other:.2f} |", flush=True)

    print(
        f"| SmolLM2 | seconds | peak, MiB | perplexity, held out | on `{TEXT.name}` |",
        "| --- " * 5 + "|",
        sep="\n",
    )
    row("bf16", source, " | ")
    for method in methods:
        out = folder / method
        command: list[object] = [
            BINARY,
            "quantize",
            source,
            out,
            "--method",
            method,
            "--group-size",
            GROUP_SIZE,
        ]
        command += ["--device", "cpu", "--calibration", calibration, "--seq-len", WINDOW_TOKENS]
        if method != "rtn":
            command += ["--samples", SAMPLES]
        if method == "gptqmodel":
            script = Path(__file__).with_name("outside") / "gptqmodel_quantize.py"
            command = [peer_python(), script, source, out, folder / "samples.json", GROUP_SIZE]
        run = watch(command)
        row(
            "GPTQModel" if method == "gptqmodel" else f"`--method {method}`",
            out,
            f"{run.seconds:.0f} | {run.peak_bytes >> 20:,}",
        )


def large(folder: Path, calibration: Path) -> None:
    model = save_4gb_falcon(folder / "falcon")
    flags = [
        "--trust-remote-code",
        "--max-cpu-memory",
        "1536MiB",
        "--device",
        "cpu",
        "--calibration",
        calibration,
    ]
    whole, resumed = (
        [BINARY, "quantize", model, folder / name, *flags, "--samples", 2, "--seq-len", 128]
        for name in ("whole", "resumed")
    )
    run = watch(whole)
    print(
        f"\nA 4 GB Falcon takes {run.seconds:.0f} s, with a peak of {run.peak_bytes >> 20:,} MiB of 1,536.",
        flush=True,
    )
    layer = random.randrange(1, 43)
    with subprocess.Popen(list(map(str, resumed)), stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        next(line for line in process.stderr if f"Block {layer} of" in line)
        process.kill()
    peak = watch(resumed).peak_bytes
    names = sorted({path.name for name in ("whole", "resumed") for path in (folder / name).iterdir()})
    same, _, _ = filecmp.cmpfiles(folder / "whole", folder / "resumed", names, shallow=False)
    print(f"Killed after layer {layer}, and resumed with a peak of {peak >> 20:,} MiB.")
    print(f"{len(same)} of {len(names)} files have the same bytes.")
    with serving(str(folder / "resumed")) as server:
        usage = post(server, "/v1/completions", {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True})[
            "usage"
        ]
    print(f"The result serves {usage['completion_tokens']} tokens.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["gptq", "gptqmodel", "awq", "rtn", "large"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    wanted = parser.parse_args().parts
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"\n{len(os.sched_getaffinity(0))} cores of {cpu_name()}\n")
    with TemporaryDirectory(dir="/var/tmp") as name:
        (calibration := Path(name, "topics.txt")).write_text(" ".join(" ".join(topics.values()).split()))
        if methods := [part for part in wanted if part != "large"]:
            beside_gptqmodel(Path(name), calibration, methods)
        if "large" in wanted:
            large(Path(name), calibration)


if __name__ == "__main__":
    main()
