"""The store through which the ranks of several hosts meet, against torch's own."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch.distributed import DistStoreError, HashStore, PrefixStore

from shardline.distributed.collectives import Distributed, NetworkRendezvous, check_collective
from shardline.distributed.store import SocketStore, serve_store
from shardline.weights.sharding import ShardPlan

EVERY_BYTE = bytes(range(256))


@pytest.fixture
def path(tmp_path_factory):
    """Short enough for a socket."""
    return str(tmp_path_factory.mktemp("store") / "socket")


def listen(path):
    return socket.create_server(path, family=socket.AF_UNIX).detach()


def test_torchs_own_code_gets_the_answers_of_torchs_own_store(path):
    def answers(inner):
        # This calls the inner store from C++, as gloo and NCCL do.
        store = PrefixStore("group", inner).clone()
        return [
            store.set("address", EVERY_BYTE),
            store.get("address"),
            store.add("count", 5),
            store.add("count", -7),
            store.compare_set("lock", "", "first"),
            store.compare_set("lock", "other", "second"),
            store.check(["address", "lock"]),
            store.check(["address", "absent"]),
            store.append("lock", "+more"),
            store.multi_get(["lock", "count"]),
            store.wait(["lock"]),
            store.num_keys(),
            store.delete_key("lock"),
            store.delete_key("lock"),
        ]

    serve_store(listen(path), timedelta(minutes=3))
    assert answers(SocketStore(path)) == answers(HashStore())


def test_a_rank_waits_for_anothers_key_and_holds_nobody_up(path):
    serve_store(listen(path), timedelta(minutes=3))
    waiter, setter = SocketStore(path), SocketStore(path)
    with pytest.raises(DistStoreError):
        waiter.wait(["address"], timedelta(milliseconds=1))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(waiter.get, "address")
        setter.set("address", EVERY_BYTE)
        assert waiting.result() == EVERY_BYTE


def test_a_store_that_has_gone_is_an_error_of_the_collective(path):
    with socket.create_server(path, family=socket.AF_UNIX):
        store = SocketStore(path)
    with pytest.raises(DistStoreError, match="was lost"):
        PrefixStore("group", store).get("address")
    with pytest.raises(DistStoreError, match="cannot be reached"):
        SocketStore(path)


@pytest.mark.parametrize(("transport", "device"), [("gloo", "cpu"), ("nccl", "cuda:0")])
def test_a_process_group_starts_on_it(path, transport, device, monkeypatch):
    if transport == "nccl" and not torch.cuda.is_available():
        pytest.skip("NCCL needs a GPU")
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    rendezvous, device = NetworkRendezvous(path, "lo", listen(path)), torch.device(device)
    collective = Distributed(ShardPlan(0, 1), transport, rendezvous, device)
    try:
        check_collective(collective, device)
        assert SocketStore(path).num_keys() > 0
    finally:
        torch.distributed.destroy_process_group()
