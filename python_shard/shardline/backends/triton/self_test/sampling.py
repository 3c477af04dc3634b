"""Compares the sampling kernels with the host's sampler, on logits that are far from any tie."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardline.arithmetic import ceil_div
from shardline.backends.host_sampler import HostSampler
from shardline.backends.reference.sampler import sample_tokens
from shardline.backends.triton.inputs import recall_tokens
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.sampler import DeviceSampler
from shardline.graph.inputs import last_sampled_by
from shardline.graph.sampling import SampleRow, SamplingParams
from shardline.proto import shard_pb2 as protocol


def sampling_fault(queue: Queue, vocabulary: int) -> str:
    history = np.arange(3, dtype=np.int32) % vocabulary
    kinds: Sequence[dict[str, Any]] = (
        {},
        {"temperature": 0.7, "top_k": 9, "top_p": 0.9},
        {"temperature": 2.0, "typical_p": 0.6, "repetition_penalty": 1.3, "presence_penalty": 0.4},
    )
    rows = []
    for slot, kind in enumerate(kinds):
        message = protocol.Sampling(seed=slot, logprobs=protocol.Sampling.PROCESSED, **kind)
        rows.append(SampleRow(slot, SamplingParams.of(message), history, len(history)))
    if vocabulary > 1:
        rows[0].allowed = b"\xfe" * ceil_div(vocabulary, 8)
    logits = torch.randn(len(rows), vocabulary, generator=torch.Generator().manual_seed(0))
    logits[:, :: max(1, vocabulary // 20)] += 40
    logits = logits.to(queue.device)
    expected = HostSampler(sample_tokens).sample(logits.clone(), rows)()

    last_sampled = queue.empty(len(rows), dtype=torch.int32)
    sampler = DeviceSampler(queue, vocabulary, last_sampled)
    for row in rows:
        sampler.admit(row.slot, row.params, history)
    read = sampler.sample(logits, rows)
    recalled = queue.send(np.array([last_sampled_by(row.slot) for row in rows], np.int32))
    recall_tokens(queue, recalled, last_sampled)
    sampler.fence()()
    for found, again, wanted in zip(read(), recalled.cpu().tolist(), expected, strict=True):
        is_same = (
            isinstance(found, protocol.Token)
            and isinstance(wanted, protocol.Token)
            and found.id == again == wanted.id
            and abs(found.logprob - wanted.logprob) < 1e-3
        )
        if not is_same:
            return "it draws other tokens than the reference"
    return ""
