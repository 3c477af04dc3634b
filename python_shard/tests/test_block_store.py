"""The files of `--kv-cache-dir`, without a model."""

import threading

import numpy as np
import torch

from shardline.block_store import store
from shardline.block_store.files import BlockFiles
from shardline.graph.cache import CacheGroup
from shardline.proto import control_pb2 as control
from shardline.proto import shard_pb2 as protocol


def test_a_sequence_that_is_larger_than_the_folder_keeps_its_beginning(tmp_path):
    files, names = BlockFiles(tmp_path, 500_000), [bytes([index]) * 32 for index in range(100)]
    for index, name in enumerate(names):
        files.write(name, np.zeros(20_000, np.uint8), index)
    assert all(files.find(names, 20_000, stops_at_a_gap=True)[:18])
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) <= 500_000


def test_a_disk_that_hangs_is_given_up_on_and_writes_to_no_block_later(tmp_path, monkeypatch):
    layer = torch.arange(12, dtype=torch.uint8).view(3, 4)
    settings = control.BlockStore(folder=str(tmp_path), max_bytes=10**6)
    blocks = store.BlockStore(settings, 0, [store.Pool(CacheGroup(), [layer])])

    def block(id):
        return [protocol.StoredBlocks.Block(id=id, key=b"key")]

    assert blocks.save(block(0)) == blocks.find([b"key"]) == blocks.load(block(1)) == [True]
    released, read = threading.Event(), BlockFiles.read
    monkeypatch.setattr(store, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(BlockFiles, "read", lambda *arguments: released.wait() and read(*arguments))
    assert blocks.load(block(2)) == blocks.find([b"key"]) == [False]
    released.set()
    blocks._disk.shutdown()
    assert layer.tolist() == [[0, 1, 2, 3], [0, 1, 2, 3], [8, 9, 10, 11]]
