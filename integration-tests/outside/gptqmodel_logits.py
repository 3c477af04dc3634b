"""Loads each folder with GPTQModel, and prints the log-probabilities that it gives these tokens."""

import json
import sys

import torch
from gptqmodel import BACKEND, GPTQModel

ids, found = torch.tensor([json.loads(sys.argv[1])]), {}
for folder in sys.argv[2:]:
    backend = BACKEND.TORCH_AWQ if "awq" in folder.rpartition("/")[2] else BACKEND.TORCH
    model = GPTQModel.load(folder, device="cpu", dtype=torch.float16, backend=backend)
    with torch.inference_mode():
        logits = model(ids).logits[0].float()
    found[folder] = logits.log_softmax(1).tolist()
print(json.dumps(found))
