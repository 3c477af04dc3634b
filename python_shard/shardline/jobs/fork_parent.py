"""The process that the probe and all shards are forked from, so that none of them imports anything.

It must never touch CUDA, gRPC or a thread pool, none of which survives a fork. It only forks and
reports exit statuses; `proto/control.proto` describes the messages.
"""

import gc
import importlib
import os
import selectors
import signal
import socket
from collections.abc import Iterator
from functools import cache

from shardline.jobs import child
from shardline.memory import host
from shardline.proto import control_pb2 as control

MAX_DESCRIPTORS = 3
# A packet says whether this process imports torch before the fork, after it, or (`=`) not at all.
IMPORT_BEFORE = b"+"
IMPORT_AFTER = b"-"


def main() -> None:
    launcher = socket.socket(fileno=0)
    exits, exit_signal = socket.socketpair()
    exit_signal.setblocking(False)
    signal.set_wakeup_fd(exit_signal.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    selector = selectors.SelectSelector()
    selector.register(launcher, selectors.EVENT_READ)
    selector.register(exits, selectors.EVENT_READ)
    parent = os.getpid()
    while True:
        for key, _ in selector.select():
            if key.fileobj is exits:
                exits.recv(4096)
                for pid, status in _reap():
                    launcher.send(control.ParentEvent(pid=pid, wait_status=status).SerializeToString())
                continue
            packet, descriptors, _, _ = socket.recv_fds(launcher, 1, MAX_DESCRIPTORS)
            if not packet:
                os._exit(0)
            if packet == IMPORT_BEFORE:
                _import_jobs()
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                child.run(parent, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            launcher.send(control.ParentEvent(pid=pid).SerializeToString())
            if packet == IMPORT_AFTER:
                _import_jobs()


@cache
def _import_jobs() -> None:
    with host.unmapping_torchs_code():
        importlib.import_module("shardline.jobs.dispatch")
    # A collection in a child would write to every object, and so copy the pages that we share.
    gc.freeze()


def _reap() -> Iterator[tuple[int, int]]:
    try:
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            yield exited
    except ChildProcessError:
        return


if __name__ == "__main__":
    main()
