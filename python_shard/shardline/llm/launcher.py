"""A launcher of this program's own, on a free loopback port and with a key that nobody else has."""

import http.client
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from tqdm import tqdm

from shardline.llm.results import LLMError

# A request waits through any restart, since nobody would send it again.
OWN_FLAGS = (
    "--hostname=127.0.0.1",
    "--port=0",
    "--json-output",
    "--end-with-stdin",
    "--recovery-timeout=1e9",
)
RESERVED = (
    "model",
    "model_id",
    "models",
    "host",
    "hostname",
    "api_key",
    "json_output",
    "shards_only",
)
STOP_SECONDS = 30
OVERLOAD_PAUSE_SECONDS = 0.1


def command_line(model: str, flags: Mapping[str, object]) -> list[str]:
    words = [f"--model-id={model}"]
    for name, given in flags.items():
        if name in RESERVED:
            raise TypeError(f"`LLM` serves only this program, so it takes no `{name}`")
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None:
                text = (
                    json.dumps(value) if isinstance(value, bool | dict) else str(value).removeprefix("torch.")
                )
                words.append(f"--{name.replace('_', '-')}={text}")
    return words


class Log:
    """Reads the launcher's JSON lines. It is apart from `Launcher`, so that its thread keeps none alive."""

    def __init__(self, process: subprocess.Popen[str], is_verbose: bool) -> None:
        self.port = 0
        self.is_ready = False
        self.settled = threading.Event()
        self._failure = ""
        self._other_lines: deque[str] = deque(maxlen=30)
        self._reader = threading.Thread(target=self._read, args=(process, is_verbose), daemon=True)
        self._reader.start()

    def cause_of_end(self) -> str:
        self._reader.join(STOP_SECONDS)
        return self._failure or "\n".join(self._other_lines) or "the launcher has ended, and did not say why"

    def _read(self, process: subprocess.Popen[str], is_verbose: bool) -> None:
        assert process.stderr
        with process.stderr:
            for line in process.stderr:
                try:
                    self._note(json.loads(line), is_verbose)
                except ValueError:
                    # The command line is refused before the log has begun.
                    self._other_lines.append(line.strip())
        self.settled.set()

    def _note(self, record: dict[str, Any], is_verbose: bool) -> None:
        message = record["message"]
        if isinstance(error := record.get("error"), dict):
            hint = [f"hint: {error['hint']}"] if error["hint"] else []
            self._failure = "\n".join([error["cause"], *error["details"], *hint])
        elif ready := re.match(r"Ready at http://[\d.]+:(\d+)", message):
            self.port, self.is_ready = int(ready[1]), True
            self.settled.set()
        elif record["level"] != "INFO" or (is_verbose and not self.is_ready):
            tqdm.write(message, sys.stderr)


class Launcher:
    def __init__(self, arguments: list[str], is_verbose: bool) -> None:
        self._key = secrets.token_hex(32)
        variables = {"API_KEY": self._key, "LOG_LEVEL": "info", "SHARDLINE_PYTHON": sys.executable}
        # It ends when its standard input does, even if this program is killed. In a session of its own,
        # it hears of an interrupt only through `stop`.
        self._process = subprocess.Popen(
            [_binary(), "serve", *OWN_FLAGS, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ | variables,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self.stop = weakref.finalize(self, _stop, self._process, os.getpid())
        try:
            self._log = Log(self._process, is_verbose)
            self._log.settled.wait()
            if not self._log.is_ready:
                raise LLMError(self._log.cause_of_end())
            self.info = self.call("/info")
        except BaseException:
            self.stop()
            raise

    def is_running(self) -> bool:
        return self.stop.alive and self._process.poll() is None

    def call(self, path: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        while True:
            connection = http.client.HTTPConnection("127.0.0.1", self._log.port)
            try:
                connection.request(
                    "POST" if body else "GET", path, json.dumps(body) if body else None, headers
                )
                response = connection.getresponse()
                reply: dict[str, Any] = json.load(response)
            except (OSError, http.client.HTTPException) as error:
                raise LLMError(str(error) if self.is_running() else self._log.cause_of_end()) from error
            finally:
                connection.close()
            if response.status == http.client.OK:
                return reply
            if response.status != http.client.TOO_MANY_REQUESTS:
                error_body = reply["error"]
                raise LLMError(error_body["message"] if isinstance(error_body, dict) else error_body)
            time.sleep(OVERLOAD_PAUSE_SECONDS)


def _binary() -> str:
    """A notebook's kernel may not have the environment's `bin` in its `PATH`."""
    installed = metadata.distribution("shardline").files or ()
    return next(str(file.locate()) for file in installed if file.parts[-2:] == ("bin", "shardline"))


def _stop(process: subprocess.Popen[str], owner: int) -> None:
    # A forked child of this program has the pipe too, and must neither stop the launcher nor keep it alive.
    if os.getpid() != owner:
        return
    assert process.stdin
    process.stdin.close()
    # The second signal skips the wait for open requests.
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGINT)
    try:
        process.wait(STOP_SECONDS)
    finally:
        process.kill()
