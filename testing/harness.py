"""Runs the real binary. Uses only the standard library, since it also runs on bare GPU hosts."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

BINARY = os.environ.get("SHARDLINE_TEST_BINARY") or str(Path(sys.executable).with_name("shardline"))
DEVICE = os.environ.get("SHARDLINE_TEST_DEVICE", "cpu")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"
# Only a test that has already failed waits this long.
PATIENCE = 180


def environment(extra=None):
    # A HOSTNAME that is an IP address would move the server off loopback.
    inherited = {name: value for name, value in os.environ.items() if name != "HOSTNAME"}
    return inherited | {name: str(value) for name, value in (extra or {}).items()}


def injecting(**faults):
    """The variables that make `injected/sitecustomize.py` plant these faults."""
    paths = [str(Path(__file__).with_name("injected")), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "FAULTS": json.dumps(faults, default=str)}


@dataclass
class Ended:
    status: int
    stdout: str
    stderr: str

    @property
    def last_line(self):
        return self.stderr.splitlines()[-1]


def run(*arguments, env=None, prefix=(), binary=BINARY, timeout=PATIENCE):
    command = [*prefix, binary, *map(str, arguments)]
    done = subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=timeout)
    return Ended(done.returncode, done.stdout, done.stderr)


def model_flags(model, *flags):
    return ["--model-id", model, "--port", 0, "--device", DEVICE, *flags]


def free_port():
    """For a program that cannot take one itself, or whose port must be known before it starts."""
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return trial.getsockname()[1]


def wait_until(condition):
    """Polls for a state that has no event of its own, and returns the condition's value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the state never came"
        time.sleep(0.02)
    return value


def in_parallel(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def process_table():
    """Each living process's parent."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent, *_ = stat.read_text().rpartition(")")[2].split()
        except (OSError, ValueError):
            continue
        if state not in "ZX":
            parents[int(stat.parent.name)] = int(parent)
    return parents


def descendants_of(root):
    table, found = process_table(), [root]
    for ancestor in found:
        found += [pid for pid, parent in table.items() if parent == ancestor]
    return found[1:]


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Stream:
    """Server-sent events, as they arrive."""

    def __init__(self, connection):
        self.close, self.response = connection.close, connection.getresponse()
        assert self.response.status == 200, self.response.read()
        self.seen, self.done = [], False

    def __iter__(self):
        while line := self.response.readline():
            if line == b"data: [DONE]\n":
                self.done = True
            elif line.startswith(b"data: "):
                self.seen.append(json.loads(line[6:]))
                yield self.seen[-1]

    def read(self, count):
        for _ in zip(range(count), self, strict=False):
            pass
        return self

    def all(self):
        list(self)
        self.close()
        return self.seen

    def choices(self):
        return [event.get("choices", event) for event in self.all()]


class Client:
    address = "127.0.0.1"

    def __init__(self, port, address=address):
        self.port, self.address = port, address

    def send(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection(self.address, self.port, timeout=PATIENCE)
        payload = body if isinstance(body, bytes | None) else json.dumps(body)
        headers = {"Content-Type": "application/json"} if headers is None else headers
        connection.request("GET" if body is None else "POST", path, payload, headers)
        return connection

    def request(self, path, body=None, headers=None):
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())

    def ok(self, path, body=None):
        reply = self.request(path, body)
        assert reply.status == 200, reply.text
        return reply.json

    def complete(self, prompt, max_tokens, **fields):
        (choice,) = self.ok("/v1/completions", completion(prompt, max_tokens, **fields))["choices"]
        return choice

    def stream(self, prompt, max_tokens, **fields):
        return Stream(self.send("/v1/completions", completion(prompt, max_tokens, stream=True, **fields)))


class Server(Client):
    """A launcher on a free loopback port, which is killed when the `with` block ends."""

    listens_on = "127.0.0.1"

    def __init__(self, model, *flags, env=None, ready=True, prefix=(), binary=BINARY, cwd=None):
        """Without a model, the flags are the whole command line."""
        command = [*prefix, binary, *map(str, model_flags(model, *flags) if model else flags)]
        self.process = subprocess.Popen(
            command, env=environment(env), stderr=subprocess.PIPE, text=True, cwd=cwd
        )
        self._keyed = {"x-api-key": flags[flags.index("--api-key") + 1]} if "--api-key" in flags else {}
        self.lines, self._logged, self._closed = [], threading.Condition(), False
        threading.Thread(target=self._read_log, daemon=True).start()
        try:
            self.port = int(self.wait_for_log(rf"Listening on http://{self.listens_on}:(\d+)")[1])
            self.url = f"http://127.0.0.1:{self.port}"
            if ready:
                self.wait_for_log("Ready at")
        except BaseException:
            self.process.kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
        if error[0]:
            print(self.log)

    @property
    def log(self):
        return "".join(self.lines)

    @property
    def grpc_target(self):
        return self.wait_for_log(r"Listening for gRPC on (127.0.0.1:\d+)")[1]

    def _read_log(self):
        with self.process.stderr:
            for line in self.process.stderr:
                with self._logged:
                    self.lines.append(line)
                    self._logged.notify_all()
        with self._logged:
            self._closed = True
            self._logged.notify_all()

    def wait_for_log(self, pattern):
        with self._logged:
            self._logged.wait_for(lambda: self._closed or re.search(pattern, self.log), PATIENCE)
            found = re.search(pattern, self.log)
            assert found, f"`{pattern}` was never logged:\n{self.log}"
            return found

    def wait_for_exit(self):
        status = self.process.wait(PATIENCE)
        with self._logged:
            self._logged.wait_for(lambda: self._closed, PATIENCE)
        return Ended(status, "", self.log)

    def status(self):
        reply = self.request("/status", headers=self._keyed)
        assert reply.status == 200, reply.text
        return reply.json

    def shard_pid(self, rank):
        return self.status()["shards"][rank]["pid"]

    def wait_for_phase(self, phase, ranks=1):
        wait_until(lambda: [shard["phase"] for shard in self.status()["shards"]].count(phase) >= ranks)

    def wait_for_restarts(self, count):
        wait_until(lambda: (status := self.status())["restarts"] >= count and status["state"] == "ready")
        assert self.status()["restarts"] == count

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.request("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def open_generations(self):
        return self.metric("tgi_queue_size") + self.metric("tgi_batch_current_size")

    def descendants(self):
        return descendants_of(self.process.pid)

    @contextmanager
    def held(self):
        """Freezes rank 0, so that requests pile up whatever the machine's speed."""
        pid = self.shard_pid(0)
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)


def completion(prompt, max_tokens, **fields):
    defaults = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}
    return {"prompt": prompt, "max_tokens": max_tokens} | defaults | fields
