"""Generates greedily by sending `Prefill` and `Decode` steps to the shards, with no scheduler between.

shardline --model-id HuggingFaceTB/SmolLM2-135M-Instruct --num-shard 2 --shards-only --shard-uds-path /tmp/s
python examples/drive_shards.py /tmp/s 2 504 3575 282 4649 314
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence

import grpc

from shardline.proto import shard_pb2 as protocol
from shardline.proto.shard_pb2_grpc import ShardStub


def generate(shards: Sequence[ShardStub], prompt: Sequence[int], count: int) -> Iterator[int]:
    info = shards[0].Info(protocol.InfoRequest())
    numbers = itertools.count(info.next_step)

    def run(call: str, entry: protocol.Entry) -> int:
        step = protocol.Step(generation=info.generation, number=next(numbers), entries=[entry])
        # Every rank must have the step before any can finish it. All give the same answer.
        streams = [getattr(shard, call)(iter([step])) for shard in shards]
        results: list[protocol.StepResult] = [result for stream in streams for result in stream]
        (outcome,) = results[0].outcomes
        if outcome.error:
            raise SystemExit(outcome.error)
        return outcome.tokens[0].id

    # A lone sequence can take slot 0, and the first blocks of each cache group.
    blocks = protocol.Blocks(ids=range((len(prompt) + count) // info.block_tokens + 1))
    admission, tables = protocol.Admission(tokens=prompt), [blocks] * len(info.caches)
    yield run(
        "Prefill", protocol.Entry(admission=admission, new_blocks=tables, count=len(prompt), sample=True)
    )
    # The slot appends each token that it samples, so a decode step only names the position.
    for position in range(len(prompt), len(prompt) + count - 1):
        yield run("Decode", protocol.Entry(start=position, count=1, sample=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prefix", help="the server's --shard-uds-path")
    parser.add_argument("shards", type=int, help="the server's --num-shard")
    parser.add_argument("prompt", type=int, nargs="+", help="token ids")
    parser.add_argument("--count", type=int, default=20, help="tokens to generate")
    given = parser.parse_args()
    stubs = [ShardStub(grpc.insecure_channel(f"unix:{given.prefix}-{rank}")) for rank in range(given.shards)]
    print(*generate(stubs, given.prompt, given.count))
