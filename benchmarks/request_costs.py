"""What requests cost as they grow tenfold, at ten times each limit, and at the edge of their share."""

import http.client
import json
import re
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import SMOL, Server, cpu_name, serving
from tables import table
from watching import processes

Request = tuple[str, dict[str, Any]]
SENTENCE = "The old lighthouse keeper counted ships, and wrote them down. "
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TIGHT_SHARE_MB = 100


def ask(**fields: Any) -> Request:
    return COMPLETIONS, {"prompt": "Hi", "max_tokens": 1, "temperature": 0} | fields


def text(size: int, filler: str = SENTENCE) -> str:
    return (filler * (size // len(filler) + 1))[:size]


def user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}


def messages(count: int) -> Request:
    turns = [user("Hi"), {"role": "assistant", "content": "Hello"}] * (count // 2)
    return "/v1/messages/count_tokens", {"messages": [*turns, user("Hi")]}


def schema(properties: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(properties)}}


def tools(count: int, path: str = "/chat_tokenize") -> Request:
    functions = [{"name": f"f{index}", "parameters": schema(2)} for index in range(count)]
    listed = [{"type": "function", "function": function} for function in functions]
    return path, {"messages": [user("Hi")], "tools": listed, "max_tokens": 1}


def stops(count: int, length: int) -> Request:
    """The answer is a run of `a`, which each string is always about to match."""
    strings = [f"{index:a>{length}}" for index in range(count)]
    return ask(stop=strings, max_tokens=64, logit_bias={"81": 100})


def streamed(tokens: int) -> Request:
    """Each token is a byte that begins a character, and so no character is ever finished."""
    return ask(stream=True, max_tokens=tokens, logit_bias={"144": 100}, ignore_eos=True)


def nested(depth: int) -> Request:
    value: Any = 0
    for _ in range(min(depth, 900)):
        value = [value]
    return ask(metadata=value)


# This has each kind of input, and the larger of its two sizes.
GROWING: dict[str, tuple[Callable[[int], Request], int]] = {
    "Prompt, bytes": (
        lambda size: (
            "/generate",
            {"inputs": text(size), "parameters": {"truncate": 8, "max_new_tokens": 1}},
        ),
        2_000_000,
    ),
    "Messages": (messages, 20_000),
    "Tools": (tools, 2000),
    "Schema, properties": (
        lambda count: ask(response_format={"type": "json", "value": schema(count)}),
        20_000,
    ),
    "Stop strings": (lambda count: stops(count, 1024), 250),
    "Stop strings, bytes each": (lambda length: stops(256, length), 1020),
    "Streamed tokens": (streamed, 1000),
}
BEYOND: dict[str, Callable[[], Request]] = {
    "Context": lambda: ask(prompt=text(10 * 8192 * 5)),
    "Body": lambda: ask(prompt="a" * (320 << 20)),
    "JSON values": lambda: ask(prompt=[5] * (10 << 20)),
    "Nesting": lambda: nested(1270),
    "Tools": lambda: tools(20_480, CHAT),
    "Schema": lambda: ask(response_format={"type": "json", "value": schema(350_000)}),
    "Regular expression": lambda: ask(response_format={"type": "regex", "value": "a?" * (5 << 20)}),
    "Stop strings": lambda: stops(2560, 1024),
    "A stop string": lambda: stops(256, 10_240),
    "Prompts": lambda: ask(prompt=["Hi"] * 20_480),
    "`n`": lambda: ask(n=1280),
    "`logprobs`": lambda: ask(logprobs=320),
}
# This has the costliest shape that each estimate has to cover, and a size to begin with.
FILLING: dict[str, tuple[Callable[[int], Request], int]] = {
    "Token ids": (lambda count: ask(prompt=[5] * count), 50_000),
    "Small objects": (lambda count: ask(metadata=[{"a": [0]}] * count), 2000),
    "Messages": (messages, 1000),
    "Text like control tokens": (
        lambda size: ("/v1/messages/count_tokens", {"messages": [user(text(size, "<|a "))]}),
        100_000,
    ),
    "Tools": (tools, 100),
    "One endless word": (lambda size: ("/tokenize", {"inputs": "a" * size}), 8000),
    "A token for each byte": (lambda size: ("/tokenize", {"inputs": text(size, "a,")}), 20_000),
    "`echo` with 32 alternatives": (
        lambda count: ask(prompt=[5, 900] * 32, echo=True, logprobs=32, n=count),
        8,
    ),
}


@dataclass(frozen=True)
class Cost:
    status: int
    seconds: float
    cpu_seconds: float
    grown_bytes: int

    def __str__(self) -> str:
        return f"{1000 * self.cpu_seconds:,.0f} ms, {self.grown_bytes / 1e6:.1f} MB"


def kilobytes(pid: int, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def own_processes(server: Server) -> list[int]:
    """Gives the launcher and the grammars' processes. A finished one's time passes to its parent."""
    own, binary = [], Path(f"/proc/{server.pid}/exe").readlink()
    for pid in processes(server.pid):
        with suppress(OSError):
            if Path(f"/proc/{pid}/exe").readlink() == binary:
                own.append(pid)
    return own


def cpu_seconds(server: Server) -> float:
    ticks = 0
    for pid in own_processes(server):
        with suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / 100


def cost_of(server: Server, request: Request, repeats: int = 1) -> Cost:
    path, body = request[0], json.dumps(request[1], separators=(",", ":")).encode()
    # An idle launcher trims its heap every two seconds.
    time.sleep(2.1)
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")
    resident, cpu, began = kilobytes(server.pid, "VmRSS"), cpu_seconds(server), time.perf_counter()
    for _ in range(repeats):
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
            # A body that is far too long is refused before it has been sent.
            with suppress(ConnectionError):
                connection.request("POST", path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            response.read()
    seconds, grown = time.perf_counter() - began, 1024 * (kilobytes(server.pid, "VmHWM") - resident)
    return Cost(response.status, seconds / repeats, (cpu_seconds(server) - cpu) / repeats, grown)


def growth_row(server: Server, name: str, build: Callable[[int], Request], size: int) -> list[str]:
    small, large = (
        cost_of(server, build(size // 10), 1 if build is streamed else 10),
        cost_of(server, build(size)),
    )
    if (small.status, large.status) != (200, 200):
        sys.exit(f"{name}: HTTP {small.status} and {large.status}")
    return [name, f"{size // 10:,}: {small}", f"{size:,}: {large}"]


def filling_row(server: Server, name: str, build: Callable[[int], Request], size: int) -> list[str]:
    """Grows the request until it is refused for its memory."""
    largest = (0, 0)
    while (cost := cost_of(server, build(size))).status not in (413, 429) and size < 1 << 24:
        largest, size = (size, max(largest[1], cost.grown_bytes)), size * 3 // 2
    return [name, f"{largest[0]:,}", f"{max(largest[1], cost.grown_bytes) / 1e6:.1f} MB"]


def main() -> None:
    print(f"{cpu_name()}, {SMOL}\n")
    with serving(SMOL) as server:
        cost_of(server, ask(response_format={"type": "json_object"}))
        rows = [growth_row(server, name, *kind) for name, kind in GROWING.items()]
        print(table(["Input", "Processor time and memory", "At ten times the size"], rows))
        costs = {name: cost_of(server, build()) for name, build in BEYOND.items()}
        rows = [
            [name, str(cost.status), f"{1000 * cost.seconds:,.0f} ms", f"{cost.grown_bytes / 1e6:.1f} MB"]
            for name, cost in costs.items()
        ]
        print(table(["Ten times the limit of", "Status", "After", "Memory"], rows))
    with serving(SMOL, "--max-request-memory", f"{TIGHT_SHARE_MB}MB") as server:
        rows = [filling_row(server, name, *kind) for name, kind in FILLING.items()]
        print(
            f"With a share of {TIGHT_SHARE_MB} MB, of which a request may have {TIGHT_SHARE_MB * 3 / 8} MB:\n"
        )
        print(table(["Input", "The largest that was taken on", "The most that the launcher grew"], rows))


if __name__ == "__main__":
    main()
