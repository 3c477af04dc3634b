"""Times one streamed completion."""

import http.client
import json
import os
import random
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

# Common words, so that one word is about one token.
TEXT = """time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work number night point home
water room mother area money story fact month book eye job word business side kind head house service
friend father power hour game line end law car city name team minute idea body back face level office
door health person art war history good new first last long great little old big high small large young"""
WORDS = TEXT.split()


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


class RequestFailed(Exception):
    pass


@dataclass(frozen=True)
class Stream:
    start: float
    # When each chunk with text or token ids, or an early finish, arrived.
    arrivals: list[float]
    end: float
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Client:
    url: str
    model: str = "default"
    timeout: float = 300
    # Merged into each request, where `None` drops a field.
    extra: Mapping[str, Any] = field(default_factory=dict)

    def first_model(self) -> str:
        with self._open("models") as response:
            return str(json.load(response)["data"][0]["id"])

    def stream(self, prompt: str, tokens: int) -> Stream:
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}, **self.extra}
        arrivals: list[float] = []
        usage: dict[str, int] = {}
        start, finished = time.perf_counter(), False
        with self._open(
            "completions", {key: each for key, each in body.items() if each is not None}
        ) as lines:
            for line in lines:
                now = time.perf_counter()
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:])
                if "error" in event:
                    raise RequestFailed(f"the stream ended in an error: {event['error']!r}")
                usage = event.get("usage") or usage
                for choice in event.get("choices") or []:
                    finished |= bool(choice.get("finish_reason"))
                    if choice.get("text") or choice.get("token_ids") or (finished and not arrivals):
                        arrivals.append(now)
        if not finished:
            raise RequestFailed("the answer was not streamed to a `finish_reason`")
        counts = (
            usage.get("prompt_tokens") or len(prompt.split()),
            usage.get("completion_tokens") or len(arrivals),
        )
        return Stream(start, arrivals, time.perf_counter(), *counts)

    @contextmanager
    def _open(self, route: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("SHARDLINE_BENCH_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        base = self.url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        payload = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(f"{base}/v1/{route}", payload, headers)
            try:
                response = urllib.request.urlopen(request, timeout=self.timeout)
            except urllib.error.HTTPError as error:
                raise RequestFailed(f"/v1/{route} answered {error.code}: {error.read(500)!r}") from error
            with response:
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise RequestFailed(str(error)) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestFailed(f"/v1/{route} does not answer as OpenAI's does: {error!r}") from error
