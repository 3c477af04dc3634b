"""torch.distributed's key-value store, through which the ranks of several hosts meet, on a Unix socket.

torch's `TCPStore` would open a port that asks for no token. Rank 0 serves this store instead, and the
launchers carry its socket to the other hosts over their own link.
"""

import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Client, Connection
from typing import Any, NoReturn

from torch.distributed import DistStoreError, HashStore, Store  # type: ignore[attr-defined]

from shardline.proto.control_pb2 import StoreReply, StoreRequest


def serve_store(listener: int, timeout: timedelta) -> None:
    """Answers every rank from background threads. `listener` is the descriptor of a listening socket."""
    store = HashStore()
    store.set_timeout(timeout)
    threading.Thread(target=_accept, args=(socket.socket(fileno=listener), store), daemon=True).start()


def _accept(listener: socket.socket, store: Store) -> NoReturn:
    listener.setblocking(True)
    while True:
        rank = Connection(listener.accept()[0].detach())
        threading.Thread(target=_answer, args=(rank, store), daemon=True).start()


def _answer(rank: Connection, store: Store) -> None:
    with rank, suppress(EOFError, OSError):
        while True:
            request = StoreRequest.FromString(rank.recv_bytes())
            try:
                reply = _apply(request, store)
            except RuntimeError as error:
                reply = StoreReply(error=str(error))
            rank.send_bytes(reply.SerializeToString())


def _apply(request: StoreRequest, store: Any) -> StoreReply:
    """`store` is untyped, since torch's annotations leave out that values may be bytes."""
    keys, values = list(request.keys), request.values
    match request.operation:
        case StoreRequest.SET:
            store.set(keys[0], values[0])
        case StoreRequest.GET:
            return StoreReply(value=store.get(keys[0]))
        case StoreRequest.ADD:
            return StoreReply(number=store.add(keys[0], request.amount))
        case StoreRequest.COMPARE_SET:
            return StoreReply(value=store.compare_set(keys[0], values[0], values[1]))
        case StoreRequest.CHECK:
            return StoreReply(number=int(store.check(keys)))
        case StoreRequest.WAIT:
            store.wait(keys, timedelta(seconds=request.seconds) if request.seconds else store.timeout)
        case StoreRequest.DELETE_KEY:
            return StoreReply(number=int(store.delete_key(keys[0])))
        case StoreRequest.NUM_KEYS:
            return StoreReply(number=store.num_keys())
    return StoreReply()


class SocketStore(Store):
    """A rank's client. torch holds only its C++ half, so keep a reference while the process group lives."""

    def __init__(self, path: str) -> None:
        super().__init__()
        try:
            self._connection = Client(path, "AF_UNIX")
        except OSError as error:
            raise DistStoreError(f"rank 0's store cannot be reached at `{path}`: {error.strerror}") from error
        self._calling = threading.Lock()

    def set(self, key: str, value: str | bytes) -> None:
        self._call(StoreRequest(operation=StoreRequest.SET, keys=[key], values=_as_bytes(value)))

    def get(self, key: str) -> bytes:
        return self._call(StoreRequest(operation=StoreRequest.GET, keys=[key])).value

    def add(self, key: str, value: int) -> int:
        return self._call(StoreRequest(operation=StoreRequest.ADD, keys=[key], amount=value)).number

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        values = _as_bytes(expected_value, desired_value)
        return self._call(StoreRequest(operation=StoreRequest.COMPARE_SET, keys=[key], values=values)).value

    def check(self, keys: Sequence[str]) -> bool:
        return bool(self._call(StoreRequest(operation=StoreRequest.CHECK, keys=keys)).number)

    def wait(self, keys: Sequence[str], timeout: timedelta = timedelta(0)) -> None:
        self._call(StoreRequest(operation=StoreRequest.WAIT, keys=keys, seconds=timeout.total_seconds()))

    def delete_key(self, key: str) -> bool:
        return bool(self._call(StoreRequest(operation=StoreRequest.DELETE_KEY, keys=[key])).number)

    def num_keys(self) -> int:
        return self._call(StoreRequest(operation=StoreRequest.NUM_KEYS)).number

    # torch's C++ looks these two up under its own names.
    deleteKey = delete_key
    getNumKeys = num_keys

    def clone(self) -> Store:
        return self

    def _call(self, request: StoreRequest) -> StoreReply:
        try:
            with self._calling:
                self._connection.send_bytes(request.SerializeToString())
                reply = StoreReply.FromString(self._connection.recv_bytes())
        except (EOFError, OSError) as error:
            raise DistStoreError("the connection to rank 0's store was lost") from error
        if reply.error:
            raise DistStoreError(reply.error)
        return reply


def _as_bytes(*values: str | bytes) -> list[bytes]:
    return [value.encode() if isinstance(value, str) else value for value in values]
