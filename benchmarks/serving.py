"""Starts the installed binary on a free loopback port."""

import json
import os
import re
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

BINARY = str(Path(sys.executable).with_name("shardline"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GPT2 = "openai-community/gpt2"


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    def status(self) -> Any:
        with urllib.request.urlopen(f"{self.url}/status") as response:
            return json.load(response)


@contextmanager
def serving(model: str, *flags: str, binary: str = BINARY) -> Iterator[Server]:
    command = [
        binary,
        "--model-id",
        model,
        "--device",
        "cpu",
        "--hostname",
        "127.0.0.1",
        "--port",
        "0",
        *flags,
    ]
    # No figure may owe anything to an earlier request, unless a flag asks for that.
    environment = os.environ | {"PREFIX_CACHING": "0"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stderr
            line = ""
            for line in process.stderr:
                if ready := re.search(r"Ready at (\S+)", line):
                    threading.Thread(target=process.stderr.read, daemon=True).start()
                    yield Server(ready[1], process.pid)
                    return
            sys.exit(line)
        finally:
            process.terminate()


def post(server: Server, path: str, body: object) -> Any:
    request = urllib.request.Request(
        server.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def smol_folder(model: str = SMOL) -> Path:
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def cpu_name() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return f"{fields.get('model name', 'an unnamed CPU')} (family {fields.get('cpu family', 'unknown')})"
