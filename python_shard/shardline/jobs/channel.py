"""A child's line to the launcher: one job comes in, reports go out."""

import socket
import struct
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

from loguru import logger

from shardline.problems import sendable
from shardline.proto import control_pb2 as control

if TYPE_CHECKING:
    from loguru import Message

LENGTH = struct.Struct(">I")
PROGRESS_REPORT_SECONDS = 0.1


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._sending = threading.RLock()

    def receive_job(self) -> control.Job:
        with self._socket.makefile("rb") as stream:
            (length,) = LENGTH.unpack(stream.read(LENGTH.size))
            return control.Job.FromString(stream.read(length))

    def send(self, report: control.Report) -> None:
        payload = report.SerializeToString()
        with self._sending:
            self._socket.sendall(LENGTH.pack(len(payload)) + payload)

    def forward_logs(self) -> None:
        logger.remove()
        logger.add(self._log, level=0)

    def begin(self, phase: str) -> None:
        self.send(control.Report(phase=phase))

    def begin_trial(self, name: str) -> None:
        self.send(control.Report(trial=name))

    def transfer(self, label: str, total: int) -> Callable[[int], None]:
        """Starts a progress bar, and returns the function that adds bytes to it from any thread."""
        return self._track(
            total,
            lambda done: control.Report(
                transfer=control.Transfer(label=label, done_bytes=done, total_bytes=total)
            ),
        )

    def count(self, label: str, total: int) -> Callable[[int], None]:
        """Like `transfer`, for things that are not bytes."""
        return self._track(
            total, lambda done: control.Report(count=control.Count(label=label, done=done, total=total))
        )

    def _track(self, total: int, report: Callable[[int], control.Report]) -> Callable[[int], None]:
        done, reported_at = 0, 0.0

        def advance(count: int) -> None:
            nonlocal done, reported_at
            with self._sending:
                done += count
                if done >= total or time.monotonic() - reported_at > PROGRESS_REPORT_SECONDS:
                    reported_at = time.monotonic()
                    self.send(report(done))

        advance(0)
        return advance

    def _log(self, message: "Message") -> None:
        record = message.record
        text = record["message"]
        if record["exception"]:
            text += "\n" + "".join(traceback.format_exception(record["exception"].value))
        self.send(control.Report(log=control.Log(level=record["level"].no, message=sendable(text))))
