"""What adapters cost: 16 streams over 8 of rank 16 against the base alone, and memory with 200 listed."""

import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from serving import SMOL, SMOL_LARGE, Server, cpu_name, post, serving, smol_folder
from tables import spread, table
from watching import held_bytes, repeating

STREAMS, ADAPTERS, RANK, LISTED = 16, 8, 16, 200
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 32, 64, 3
BUDGET = 1_100_000_000


def write_adapters(model: str, root: Path, count: int) -> str:
    """Each changes every linear layer of every block. Gives the value of `--lora-adapters`."""
    with safe_open(smol_folder(model) / "model.safetensors", "pt") as file:
        names = [name for name in file.keys() if name.endswith("_proj.weight")]  # noqa: SIM118
        shapes = {name.removesuffix(".weight"): file.get_slice(name).get_shape() for name in names}
    for index in range(count):
        (folder := root / f"a{index}").mkdir(parents=True)
        tensors = {
            f"base_model.model.{module}.lora_{half}.weight": (0.01 * torch.randn(shape)).bfloat16()
            for module, (outputs, inputs) in shapes.items()
            for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
        }
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(
            json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK})
        )
    return ",".join(f"a{index}={root}/a{index}" for index in range(count))


def tokens_a_second(server: Server, names: list[str], new_tokens: int = NEW_TOKENS) -> float:
    def ask(index: int) -> None:
        prompt = list(range(1000 + index, 1000 + index + PROMPT_TOKENS))
        fields = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        post(server, "/v1/completions", {"model": names[index], "prompt": prompt} | fields)

    began = time.perf_counter()
    with ThreadPoolExecutor(min(len(names), 2 * STREAMS)) as pool:
        list(pool.map(ask, range(len(names))))
    return len(names) * new_tokens / (time.perf_counter() - began)


def speed_row(model: str, root: Path) -> list[str]:
    flag, mixed = write_adapters(model, root, ADAPTERS), [f"a{index % ADAPTERS}" for index in range(STREAMS)]
    os.sync()
    with serving(model) as plain, serving(model, "--lora-adapters", flag) as adapted:
        # This loads the adapters.
        tokens_a_second(adapted, mixed, 1)
        rounds = [
            (tokens_a_second(plain, [""] * STREAMS), tokens_a_second(adapted, mixed)) for _ in range(ROUNDS)
        ]
    share = statistics.median(with_adapters / without for without, with_adapters in rounds)
    return [model, *map(spread, zip(*rounds, strict=True)), f"{share:.0%}"]


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        rows = [speed_row(model, Path(folder, model)) for model in sys.argv[1:] or (SMOL_LARGE, SMOL)]
        print(f"{STREAMS} streams over {ADAPTERS} adapters of rank {RANK}, on {cpu_name()}")
        print(table(["Model", "The base alone, tok/s", "With adapters, tok/s", "Kept"], rows))
        if sys.argv[1:]:
            return
        flag, sizes = write_adapters(SMOL, Path(folder, "many"), LISTED), []
        with serving(SMOL, "--lora-adapters", flag, "--max-cpu-memory", str(BUDGET)) as server:
            with repeating(lambda: sizes.append(held_bytes(server.pid))):
                tokens_a_second(server, [f"a{index}" for index in range(LISTED)], 4)
            restarts = server.status()["restarts"]
    peak = max(sizes) / 1e6
    print(f"{LISTED} adapters in turn: at most {peak:.0f} of {BUDGET / 1e6:.0f} MB, and {restarts} restarts")


if __name__ == "__main__":
    main()
