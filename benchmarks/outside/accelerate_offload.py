"""Prints how long one batch takes under Accelerate's disk offload. Arguments: model, RAM, prompts, tokens."""

import json
import sys
import tempfile
import time
from typing import Any

import torch
import transformers

folder, ram, prompts, count = (
    sys.argv[1],
    sys.argv[2],
    torch.tensor(json.loads(sys.argv[3])),
    int(sys.argv[4]),
)
with tempfile.TemporaryDirectory() as offloaded:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map="auto", max_memory={"cpu": ram}, offload_folder=offloaded
    )
    began = time.perf_counter()
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        min_new_tokens=count,
        max_new_tokens=count,
        do_sample=False,
    )
    print(time.perf_counter() - began)
