"""OpenVINO GenAI's continuous batching, at its defaults but for the prefix cache."""

import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai as genai  # type: ignore[import-not-found]
from worker import logprobs, serve

FORMATS = {"16": ["fp16"], "8": ["int8"], "4": ["int4", "--group-size", "64", "--ratio", "1.0"]}


class OpenVino:
    def __init__(self, model: Path, bits: str, converted: Path, threads: int) -> None:
        self._folder, self._ids = converted / f"openvino-{bits}", count()
        if not self._folder.exists():
            export = [
                str(Path(sys.executable).with_name("optimum-cli")),
                "export",
                "openvino",
                "-m",
                str(model),
            ]
            export += ["--task", "text-generation-with-past", "--weight-format", *FORMATS[bits]]
            subprocess.run([*export, draft := converted / f"openvino-{bits}.draft"], check=True)
            draft.replace(self._folder)
        settings = genai.SchedulerConfig()
        settings.enable_prefix_caching, settings.num_kv_blocks, settings.max_num_batched_tokens = (
            False,
            256,
            2048,
        )
        self._pipeline = genai.ContinuousBatchingPipeline(
            self._folder, settings, "CPU", {"INFERENCE_NUM_THREADS": threads}
        )

    def weight_bytes(self) -> int:
        return (self._folder / "openvino_model.bin").stat().st_size

    def complete(self, prompts: list[list[int]], tokens: int) -> tuple[float, list[list[float]]]:
        settings, start = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True), time.perf_counter()
        handles = [
            self._pipeline.add_request(next(self._ids), openvino.Tensor(np.array([ids])), settings)
            for ids in prompts
        ]
        arrivals: list[list[float]] = [[] for _ in prompts]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            for handle, own in zip(handles, arrivals, strict=True):
                while handle.can_read():
                    own += [
                        time.perf_counter() for output in handle.read().values() for _ in output.generated_ids
                    ]
        return start, arrivals

    def score(self, ids: list[int]) -> list[float]:
        model = openvino.compile_model(self._folder / "openvino_model.xml", "CPU")
        inputs = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "position_ids": [range(len(ids))]}
        arrays = {name: np.array(values) for name, values in inputs.items()} | {
            "beam_idx": np.zeros(1, np.int32)
        }
        return logprobs(model(arrays)["logits"][0], ids)


serve(OpenVino)
