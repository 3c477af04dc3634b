"""Runs a whole model as a shard does, offloaded where it must be: to write text, and to score it."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.problems import Problem
from shardline.proto import control_pb2 as control
from shardline.proto import shard_pb2 as protocol
from shardline.quantize.calibration import Vocabulary
from shardline.quantize.report import Reporter
from shardline.shard import start as shard


@dataclass
class Evaluator:
    deployment: control.Deployment
    reporter: Reporter

    def __post_init__(self) -> None:
        info, start_engine, *_ = shard.load(control.ShardJob(deployment=self.deployment), self.reporter, None)
        self._blocks = [cache.blocks for cache in info.caches]
        self._engine = start_engine(self._blocks)

    def write(self, vocabulary: Vocabulary, seeds: range, length: int) -> Tensor:
        """Each sample starts from a random token, so that they are not all about the same thing."""
        blocks = ceil_div(length, self._engine.block_size)
        prompts = [
            [*vocabulary.start, random.Random(seed).randrange(vocabulary.size)][-length:] for seed in seeds
        ]
        known = len(prompts[0])
        maximum = min(
            self.deployment.max_sequences,
            self.deployment.max_step_tokens // known,
            min(self._blocks) // blocks,
        )
        advance = self.reporter.count("Tokens written", len(seeds) * (length - known))
        for first in range(0, len(seeds), maximum):
            batch = prompts[first : first + maximum]
            entries = [
                self._admit(slot, prompt, blocks, protocol.Sampling(temperature=1, top_p=0.95, seed=seed))
                for slot, (prompt, seed) in enumerate(zip(batch, seeds[first:], strict=False))
            ]
            for entry in entries:
                entry.count, entry.sample = known, True
            for position in range(known, length):
                for sample, outcome in zip(batch, self._run(entries), strict=True):
                    sample.append(outcome.tokens[0].id)
                entries = [
                    protocol.Entry(slot=slot, start=position, count=1, sample=True)
                    for slot in range(len(batch))
                ]
                advance(len(batch))
        return torch.tensor(prompts)

    def perplexity(self, samples: Tensor) -> float:
        length, step = samples.shape[1], self.deployment.max_step_tokens
        logprobs: list[float] = []
        for sample in samples.tolist():
            entry = self._admit(0, sample, ceil_div(length, self._engine.block_size), protocol.Sampling())
            entry.admission.score_from = 1
            entry.admission.score_until = length
            for start in range(0, length - 1, step):
                entry.start, entry.count = start, min(step, length - 1 - start)
                logprobs += [token.logprob for token in self._run([entry])[0].scored]
                entry = protocol.Entry()
        return math.exp(min(-sum(logprobs) / len(logprobs), 700))

    def _admit(
        self, slot: int, tokens: list[int], blocks: int, sampling: protocol.Sampling
    ) -> protocol.Entry:
        own = protocol.Blocks(ids=range(slot * blocks, (slot + 1) * blocks))
        admission = protocol.Admission(tokens=tokens, sampling=sampling)
        return protocol.Entry(slot=slot, admission=admission, new_blocks=[own] * len(self._blocks))

    def _run(self, entries: Sequence[protocol.Entry]) -> Sequence[protocol.Outcome]:
        outcomes = self._engine.run(protocol.Step(entries=entries), may_admit=True).outcomes
        for outcome in outcomes:
            if outcome.error:
                raise Problem("tensor", "logits", outcome.error)
        return outcomes
