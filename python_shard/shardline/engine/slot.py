"""What a shard keeps of a sequence: nothing that the launcher could not send again."""

import numpy as np
from torch import Tensor

from shardline.engine.sampler import Sampler, Tokens
from shardline.proto import shard_pb2 as protocol


class Slot:
    def __init__(self, admission: protocol.Admission, max_tokens: int, cache_groups: int) -> None:
        self.length = self.admitted = len(admission.tokens)
        self.rotary_length = admission.rotary_length or self.length
        # Set by an engine that learns of a failed draw only after it has queued the next step.
        self.failed = False
        # One more than can be computed: the last token sampled never is.
        self._tokens = np.empty(max_tokens + 1, dtype=np.int32)
        self._tokens[: self.length] = admission.tokens
        self.sampler = Sampler(admission.sampling)
        self.scored = range(admission.score_from, min(admission.score_until, self.length))
        # The logits for its next token, [1, vocabulary], if a step computed them and got no mask in time.
        self.kept_logits: Tensor | None = None
        # How much of each of its block tables is filled.
        self.block_counts = [0] * cache_groups

    @property
    def tokens(self) -> Tokens:
        return self._tokens[: self.length]

    def append(self, token: int) -> None:
        self._tokens[self.length] = token
        self.length += 1
