"""What a back end's sampler is given, and what it must do. `proto/shard.proto` says what each field means."""

import hashlib
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline.proto import shard_pb2 as protocol

Tokens = NDArray[np.int32]
TokenIndexes = NDArray[np.int64]
# A sampled token is its bare id if there is nothing more to say of it, and `None` if its row is not finite.
Sampled = protocol.Token | int | None
NOISE_KEYS = struct.Struct("<II")
_SEED_AND_POSITION = struct.Struct("<QQ")
# Copying this is quicker than making a new one.
_NEW_HASH = hashlib.blake2b(digest_size=NOISE_KEYS.size)


class LogitBias(NamedTuple):
    ids: Tokens
    amounts: NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """One sequence's parameters. They hold no state, so they are the same after a preemption or a restart."""

    # 0 is greedy.
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    # The first position that the frequency and presence penalties count.
    count_from: int
    logit_bias: LogitBias | None
    seed: int
    logprobs: protocol.Sampling.Logprobs
    top_n: int

    @staticmethod
    def of(message: protocol.Sampling) -> "SamplingParams":
        logit_bias = None
        if bias := message.logit_bias:
            # A bias may name the whole vocabulary, so it is never made into a list of Python objects.
            ids = np.fromiter(bias, np.int32, len(bias))
            logit_bias = LogitBias(ids, np.fromiter((bias[token] for token in bias), np.float32, len(bias)))
        return SamplingParams(
            temperature=message.temperature,
            top_k=message.top_k,
            top_p=message.top_p if message.HasField("top_p") else 1.0,
            min_p=message.min_p if message.temperature else 0.0,
            typical_p=message.typical_p if message.HasField("typical_p") else 1.0,
            repetition_penalty=message.repetition_penalty if message.HasField("repetition_penalty") else 1.0,
            frequency_penalty=message.frequency_penalty,
            presence_penalty=message.presence_penalty,
            count_from=message.count_from,
            logit_bias=logit_bias,
            seed=message.seed,
            logprobs=message.logprobs,
            top_n=message.top_n,
        )

    @property
    def is_penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    def noise_keys(self, position: int) -> bytes:
        """Gives the two 32-bit keys from which every back end makes the same noise for this position."""
        if self.temperature == 0:
            return bytes(NOISE_KEYS.size)
        keys = _NEW_HASH.copy()
        keys.update(_SEED_AND_POSITION.pack(self.seed, position))
        return keys.digest()


@dataclass(slots=True)
class SampleRow:
    """What goes with one row of logits. Its token depends on nothing else.

    A slot uses the same object in every step, so a sampler must be done with it when `sample` returns.
    """

    slot: int
    params: SamplingParams
    all_tokens: Tokens
    # The position of the token to be sampled.
    position: int
    # A grammar's mask, as in `Entry.allowed`. An empty one allows every token.
    allowed: bytes = b""
    banned: TokenIndexes | None = None

    @property
    def tokens(self) -> Tokens:
        """The sequence so far. With an asynchronous sampler, the latest tokens may still read as zeros."""
        return self.all_tokens[: self.position]


def allowed_tokens(mask: bytes, vocabulary: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(mask, np.uint8), count=vocabulary, bitorder="little").view(np.bool_)


class Sampler(Protocol):
    """`sample` and `score` give a call that reads their tokens, once a later `fence` has been waited for."""

    # Whether they only queue their work on the device. The next step can then begin before the tokens are
    # read, and names each of them by `last_sampled_by`.
    is_asynchronous: bool
    # If so, this is `[slots]` on the device, and holds those tokens.
    last_sampled: Tensor | None

    def admit(self, slot: int, params: SamplingParams, tokens: Tokens) -> None:
        """Starts whatever the sampler keeps for a slot."""

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> Callable[[], Sequence[Sampled]]:
        """Overwrites the `[rows, vocabulary]` logits."""

    def score(self, logits: Tensor, tokens: Tokens, top_n: int) -> Callable[[], list[protocol.Token]]:
        """Gives each known token its log-probability under its row of logits."""

    def fence(self) -> Callable[[], object]:
        """Gives a call that waits for all the work that is queued now. Any thread may make it."""
