"""Quantizes with GPTQModel. Arguments: model, output folder, a JSON file of samples, the group size."""

import json
import os
import sys
from pathlib import Path

os.environ["GPTQMODEL_CPU_WORKERS"] = str(len(os.sched_getaffinity(0)))

import torch
from gptqmodel import GPTQModel, QuantizeConfig  # type: ignore[import-not-found]

source, out, samples, group_size = sys.argv[1:]
# It leaves logs in the working directory.
os.chdir(Path(out).parent)
# Without AVX-512 BF16, it is three times as fast in float32.
dtype = torch.bfloat16 if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else torch.float32
model = GPTQModel.load(source, QuantizeConfig(bits=4, group_size=int(group_size), device="cpu"), dtype=dtype)
model.quantize(
    [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in json.loads(Path(samples).read_text())]
)
model.save(out)
