"""Moves this rank's part of KV cache blocks between its pools and their files, on the threads of the calls.

No fault of the disk's reaches a request: a block that cannot be had in time is computed again.
"""

import hashlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from loguru import logger

from shardline.block_store.files import BlockFiles, Contents
from shardline.graph.cache import CacheGroup, CacheKind
from shardline.proto import control_pb2 as control
from shardline.proto import shard_pb2 as protocol

Result = TypeVar("Result")
Blocks = Sequence[protocol.StoredBlocks.Block]

# A block's first use takes page faults, which cost more than its reading. So a load is cut into so many runs.
RUNS = 2
# Each run reads one file while it copies another into its block. The memory plan counts on this.
BUFFERS = 2 * RUNS
# The kernel is told of files so many at a time, and up to twice as many ahead.
ANNOUNCED = 32
PATIENCE_SECONDS = 10
# After a failure to write, or any wait that ran out, the disk is left alone for this long.
REST_SECONDS = 30


class Pool:
    """One cache group's memory. Each of `layers` is uint8 `[blocks, bytes]`, on the device."""

    def __init__(self, group: CacheGroup, layers: Sequence[torch.Tensor]) -> None:
        self.group = group
        self.sizes = [layer.shape[1] for layer in layers]
        self.block_bytes = sum(self.sizes)
        places = [slice(start, end) for start, end in pairwise([0, *accumulate(self.sizes)])]
        pairs = list(zip(layers, places, strict=True))
        # numpy's indexing costs a fraction of torch's.
        self._on_host = [(layer.numpy(), place) for layer, place in pairs if layer.is_cpu]
        self._on_gpu = [(layer, place) for layer, place in pairs if not layer.is_cpu]

    def read(self, block: int) -> Contents:
        contents = np.empty(self.block_bytes, np.uint8)
        for array, place in self._on_host:
            contents[place] = array[block]
        for layer, place in self._on_gpu:
            torch.from_numpy(contents[place]).copy_(layer[block])
        return contents

    def write(self, block: int, contents: Contents) -> None:
        for array, place in self._on_host:
            array[block] = contents[place]
        for layer, place in self._on_gpu:
            layer[block].copy_(torch.from_numpy(contents[place]))


class BlockStore:
    def __init__(self, settings: control.BlockStore, rank: int, pools: Sequence[Pool]) -> None:
        self._files = BlockFiles(Path(settings.folder), settings.max_bytes)
        self._pools = pools
        self._salts = [
            hashlib.sha256(repr((settings.model_key, rank, index, pool.group, pool.sizes)).encode()).digest()
            for index, pool in enumerate(pools)
        ]
        # Only these threads touch the disk, and never a pool. So one that hangs can be left behind.
        self._disk = ThreadPoolExecutor(BUFFERS)
        self._runs = ThreadPoolExecutor(RUNS)
        self._no_reads_until = self._no_writes_until = 0.0
        self._has_warned = False

    def find(self, keys: Sequence[bytes]) -> list[bool]:
        found: list[bool] = []
        for group, pool in enumerate(self._pools):
            names = [self._name(group, key) for key in keys]
            search = self._begin(self._files.find, names, pool.block_bytes, pool.group.kind is CacheKind.FULL)
            found += self._await(search) or [False] * len(keys)
        return found

    def load(self, blocks: Blocks) -> list[bool]:
        """It goes on past a damaged file, so that all of those are found and then written again."""
        ends = pairwise(len(blocks) * run // RUNS for run in range(RUNS + 1))
        return list(chain(*self._runs.map(self._load_run, (blocks[start:end] for start, end in ends))))

    def _load_run(self, blocks: Blocks) -> list[bool]:
        reads: deque[tuple[protocol.StoredBlocks.Block, Future[Contents | None] | None]] = deque()
        loaded: list[bool] = []
        # A new buffer's page faults take as long as reading into it. One that was given up on is not reused.
        spare: list[Contents] = []

        def finish_oldest() -> None:
            block, read = reads.popleft()
            if (contents := self._await(read)) is not None:
                self._pools[block.group].write(block.id, contents)
                spare[:] = [contents]
            loaded.append(contents is not None)

        names = [self._name(block.group, block.key) for block in blocks]
        for at, (block, name) in enumerate(zip(blocks, names, strict=True)):
            if at % ANNOUNCED == 0:
                self._begin(self._files.announce, names[at + ANNOUNCED if at else 0 : at + 2 * ANNOUNCED])
            size = self._pools[block.group].block_bytes
            buffer = spare.pop() if spare and len(spare[0]) == size else np.empty(size, np.uint8)
            reads.append((block, self._begin(self._files.read, name, buffer)))
            if len(reads) > 1:
                finish_oldest()
        while reads:
            finish_oldest()
        return loaded

    def save(self, blocks: Blocks) -> list[bool]:
        return [time.monotonic() >= self._no_writes_until and self._save(block) for block in blocks]

    def _save(self, block: protocol.StoredBlocks.Block) -> bool:
        name, contents = self._name(block.group, block.key), self._pools[block.group].read(block.id)
        is_new = self._await(self._begin(self._files.write, name, contents, block.index))
        if is_new is None:
            self._no_writes_until = time.monotonic() + REST_SECONDS
        return bool(is_new)

    def _name(self, group: int, key: bytes) -> bytes:
        return hashlib.sha256(self._salts[group] + key).digest()

    def _begin(self, work: Callable[..., Result], *arguments: object) -> Future[Result] | None:
        return self._disk.submit(work, *arguments) if time.monotonic() >= self._no_reads_until else None

    def _await(self, work: Future[Result] | None) -> Result | None:
        if work is None:
            return None
        try:
            return work.result(PATIENCE_SECONDS)
        except TimeoutError:
            work.cancel()
            self._no_reads_until = time.monotonic() + REST_SECONDS
            self._warn(f"it has not answered for {PATIENCE_SECONDS} s")
        except OSError as error:
            self._warn(error.strerror or str(error))
        return None

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            logger.warning(
                f"`--kv-cache-dir {self._files.parent}` cannot be used just now: {cause}. "
                "That only costs time, and it is tried again without another warning"
            )
        self._has_warned = True
