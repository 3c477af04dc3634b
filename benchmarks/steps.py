"""Where a step's time goes: op by op in this process, and what serving it over HTTP adds."""

import argparse
import random
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from limits import Limits
from serving import serving, smol_folder
from shardline.backends.native.backend import NativeBackend
from shardline.backends.native.kv_cache import BLOCK_SIZE
from shardline.distributed.collectives import Alone
from shardline.graph.inputs import Capacity, StepInput, StepInputs
from shardline.graph.trace import trace
from shardline.problems import Problems
from shardline.proto import control_pb2 as control
from shardline.shard import start as shard
from tables import table
from workloads import over_http, single

# Each step has its sequences, the tokens that each has already, and those that each adds.
STEPS = {"One stream": (1, 96, 1), "16 streams": (16, 160, 1), "Prefill": (1, 512, 512)}
KINDS = dict.fromkeys(["linear", "linear_quantized", "linear_superblocks"], "Matmuls") | {
    "attend": "Attention"
}


class Bare:
    """A model's compiled step, with nothing around it."""

    def __init__(self, folder: Path, quantize: str, limits: Limits) -> None:
        deployment = control.Deployment(
            config_folder=str(folder),
            weights_path=str(folder),
            model_options=control.ModelOptions(quantize=quantize),
        )
        model, checkpoint = shard.open_loader(deployment, Problems()).build(Alone.plan, Problems())
        self._backend = NativeBackend(limits.machine, torch.bfloat16, Alone())
        self._backend.load(checkpoint.weights, lambda count: None)
        graph = trace(model)
        blocks = 16 * 1024 // BLOCK_SIZE
        self._runner: Any = self._backend.compile(
            graph, Capacity(512, 16, 1024), dict.fromkeys(graph.groups, blocks)
        )
        self._inputs: StepInputs = self._runner.inputs
        for block_tables in self._inputs.block_tables.values():
            block_tables[:] = torch.arange(blocks).view(-1, 16).T
        # Pages that were never written would all be read from one.
        for start in range(0, 160, 32):
            self.time(16, start, 32)
        self.time(1, 0, 512)

    def time(self, sequences: int, start: int, count: int) -> list[tuple[str, float]]:
        inputs, rows = self._inputs, sequences * count
        inputs.named[StepInput.TOKEN_IDS][:rows, 0] = torch.arange(rows) * 7 + 300
        inputs.named[StepInput.POSITIONS][:rows, 0] = torch.arange(start, start + count).repeat(sequences)
        inputs.spans[:sequences] = torch.tensor([[slot, start, count] for slot in range(sequences)])
        inputs.named[StepInput.LOGITS_INDICES][:sequences, 0] = torch.arange(sequences) * count + count - 1
        (stage,) = self._runner.stages
        return list(stage.__self__.time(rows, sequences))

    def stream_seconds(self) -> float:
        """Gives the seconds for each token of `workloads.single`."""
        spans = self._inputs.spans.numpy()
        self.time(1, 32, 1)
        began = time.perf_counter()
        for position in range(32, 32 + 127):
            spans[0, 1] = position
            self._runner.step(1, 1)
        return (time.perf_counter() - began) / 127


def shares(bare: Bare, name: str, detailed: bool) -> list[str]:
    runs = [bare.time(*STEPS[name]) for _ in range(5 if name == "Prefill" else 41)]
    spent: Counter[str] = Counter()
    for op in zip(*runs, strict=True):
        spent[op[0][0] if detailed else KINDS.get(op[0][0], "Others")] += round(
            1e9 * statistics.median(each[1] for each in op)
        )
    parts = ", ".join(
        f"{kind.lower()} {nanoseconds / spent.total():.1%}" for kind, nanoseconds in spent.most_common()
    )
    return [name, f"{spent.total() / 1e6:.2f}", parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--rounds", type=int, default=21, help="0 leaves out HTTP")
    parser.add_argument("--detailed", action="store_true", help="list every op")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    folder, limits = arguments.model or smol_folder(), Limits()
    for quantize in ("", "int4"):
        limits.measure()
        bare = Bare(folder, quantize, limits)
        print(
            table(
                [quantize or "bf16", "ms", "Of which"],
                [shares(bare, name, arguments.detailed) for name in STEPS],
            )
        )
        if not arguments.rounds:
            continue
        with serving(str(folder), *(["--quantize", quantize] if quantize else [])) as server:
            rounds = [
                (
                    bare.stream_seconds(),
                    1 / single(over_http(server.url), random.Random(turn))["decode_tok_s"],
                )
                for turn in range(arguments.rounds)
            ]
        alone, served = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
        print(f"A token takes {alone:.2f} ms here and {served:.2f} ms over HTTP", end=": ")
        rest = statistics.median(1 - without / over for without, over in rounds)
        print(f"round by round, {rest:.1%} is the rest\n")
    print(limits)


if __name__ == "__main__":
    main()
