"""What SmolLM2-1.7B gains from the 135M as its draft, from a useless one, and offloaded from its own copy."""

import argparse
import json
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

import engines
import outside_tools
import random_models
from offload import evictor
from serving import SMOL, SMOL_LARGE, Server, cpu_name, post, serving, smol_folder
from tables import spread
from watching import held_bytes, repeating
from workloads import Complete, over_http

QUESTIONS = (
    "Write a Python function that merges two sorted lists, and explain it.",
    "Why is the sky blue? Explain it to a student.",
    "Write a short story about a lighthouse keeper.",
    "A train goes 180 km in 2.5 hours. How far does it go in 4 hours? Show your steps.",
)
# No answer under it can end within the benchmark's tokens.
STEPS = {
    "type": "array",
    "minItems": 20,
    "items": {
        "type": "object",
        "properties": {"step": {"type": "integer"}, "text": {"type": "string"}},
        "required": ["step", "text"],
        "additionalProperties": False,
    },
}
AS_STEPS = ' Answer with a JSON array of objects, each with "step" and "text".'
BUDGET = 2 << 30
# llama.cpp's bindings take a fixed number of draft tokens.
PEER_DEPTH = 4
Side = Callable[[], float]


def chat_prompts(ending: str = "") -> list[str]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SMOL_LARGE)
    chats = ([{"role": "user", "content": question + ending}] for question in QUESTIONS)
    return [tokenizer.apply_chat_template(each, tokenize=False, add_generation_prompt=True) for each in chats]


def speed(complete: Complete, prompts: Sequence[str], tokens: int, streams: int = 1) -> float:
    """Gives the tokens a second after the first ones. One stream takes the prompts in turn."""
    batches = [[prompt] for prompt in prompts] if streams == 1 else [(list(prompts) * streams)[:streams]]
    answers = [complete(batch, tokens) for batch in batches]
    seconds = sum(max(each.end for each in own) - min(each.arrivals[0] for each in own) for own in answers)
    return len(batches) * streams * (tokens - 1) / seconds


def compare(name: str, rounds: int, sides: Mapping[str, Side]) -> None:
    """The sides take turns, and each is set against the first."""
    figures = list(zip(*([side() for side in sides.values()] for _ in range(rounds)), strict=True))
    for side, own in zip(sides, figures, strict=True):
        ratio = statistics.median(each / first for each, first in zip(own, figures[0], strict=True))
        print(f"| {name} | {side} | {spread(own)} | {ratio:.2f} |", flush=True)


def llama_cpp_speed(prompts: Sequence[str], tokens: int, depth: int) -> float:
    folders = [smol_folder(model) for model in (SMOL_LARGE, SMOL)]
    files = [
        str(engines.gguf_file(each, "BF16", random_models.CONVERTED / f"{each.name}-converted"))
        for each in folders
    ]
    script = Path(__file__).with_name("outside") / "llama_cpp_drafts.py"
    task = json.dumps([*files, depth, tokens, prompts])
    return float(outside_tools.succeed(outside_tools.llama_cpp_python(), script, task).split()[-1])


def resident(rounds: int, tokens: int, parts: Sequence[str]) -> None:
    prompts = chat_prompts()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir="/var/tmp")))
        drafts = {"the 135M": str(smol_folder())}
        if "useless" in parts:
            drafts["random weights"] = str(
                random_models.save(transformers.AutoConfig.from_pretrained(SMOL), folder)
            )
        flags = {"none": list[str]()} | {name: ["--draft-model", draft] for name, draft in drafts.items()}
        servers = {name: stack.enter_context(serving(SMOL_LARGE, *own)) for name, own in flags.items()}

        def sides(
            names: Sequence[str], streams: int = 1, ending: str = "", **fields: object
        ) -> dict[str, Side]:
            prompts = chat_prompts(ending)

            def side(server: Server) -> Side:
                return lambda: speed(over_http(server.url, **fields), prompts, tokens, streams)

            return {name: side(servers[name]) for name in ("none", *names)}

        for server in servers.values():
            over_http(server.url)(["Hello"], 16)
        if "pair" in parts:
            greedy = sides(list(drafts))
            if "llama.cpp" in parts:
                greedy["none, in llama.cpp"] = lambda: llama_cpp_speed(prompts, tokens, 0)
                greedy["the 135M, in llama.cpp"] = lambda: llama_cpp_speed(prompts, tokens, PEER_DEPTH)
            compare("one stream, greedy", rounds, greedy)
            compare("one stream, at 0.7", rounds, sides(["the 135M"], temperature=0.7, seed=1))
        if "schema" in parts:
            form = {"type": "json", "value": STEPS}
            guided = sides(["the 135M"], ending=AS_STEPS, ignore_eos=False, response_format=form)
            compare("one stream, under a JSON Schema", rounds, guided)
        if "useless" in parts:
            compare("16 streams, greedy", rounds, sides(["the 135M"], streams=16))


@contextmanager
def starved(server: Server, model: Path) -> Iterator[list[int]]:
    """Keeps evicting the page cache, and gives the readings of the server's memory."""
    evict, sizes = evictor(model), list[int]()

    def watch() -> None:
        evict(server.pid)
        sizes.append(held_bytes(server.pid))

    # Pages that are not yet on the disk cannot be evicted.
    os.sync()
    with repeating(watch):
        yield sizes


def offloaded(tokens: int) -> None:
    prompts, model = chat_prompts(), smol_folder(SMOL_LARGE)
    bodies = [{"prompt": each, "temperature": 0, "ignore_eos": True, "logprobs": 1} for each in prompts]

    def answers(server: Server, count: int) -> list[object]:
        return [
            post(server, "/v1/completions", body | {"max_tokens": count})["choices"] for body in bodies[:2]
        ]

    with serving(SMOL_LARGE) as server:
        expected = answers(server, tokens)
    speeds = []
    # Plain offload takes as long for each token, so a few do.
    for name, flags, count in (("none", ("--speculate", "0"), 7), ("its own copy", (), tokens)):
        with serving(SMOL_LARGE, "--offload", "--max-cpu-memory", f"{BUDGET >> 20}MiB", *flags) as server:
            with starved(server, model) as sizes:
                # The server's first steps time the disk.
                over_http(server.url)(["Hello"], 2)
                speeds.append(speed(over_http(server.url), prompts[:1] if flags else prompts, count))
            assert flags or answers(server, tokens) == expected, (
                "the answers differ from the resident model's"
            )
        peak = f"peak {max(sizes) >> 20:,} of {BUDGET >> 20:,} MiB"
        print(f"| offloaded, {peak} | {name} | {speeds[-1]:.2f} | {speeds[-1] / speeds[0]:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every = ["pair", "llama.cpp", "schema", "useless", "offloaded"]
    parser.add_argument("--parts", nargs="*", choices=every, default=every)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"\nSmolLM2-1.7B in bfloat16 on {len(os.sched_getaffinity(0))} cores of {cpu_name()}\n")
    print("| | draft | tok/s | ratio |\n| --- | --- | --- | --- |")
    if {"pair", "schema", "useless"} & set(arguments.parts):
        resident(arguments.rounds, arguments.tokens, arguments.parts)
    if "offloaded" in arguments.parts:
        offloaded(arguments.tokens)


if __name__ == "__main__":
    main()
