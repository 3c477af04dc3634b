"""The requests that the soak draws from. Each has one right answer."""

import json
from contextlib import closing
from dataclasses import dataclass

from harness import completion

SENTENCE = "the old lighthouse keeper counted ships and wrote down every storm that came over grey water"
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer", "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
OF_EACH_KIND = 6


@dataclass(frozen=True, eq=False)
class Request:
    kind: str
    path: str
    body: dict | bytes
    is_streamed: bool
    is_heavy: bool = False

    def ask(self, server, leave_after=None):
        """The status, and the events or the body without their ids and times."""
        with closing(server.send(self.path, self.body)) as connection:
            response = connection.getresponse()
            if response.status != 200:
                return response.status, [response.read()]
            if not self.is_streamed:
                return 200, [_repeatable(response.read())]
            events = []
            while len(events) != leave_after and (line := response.readline()):
                if line.startswith(b"data: "):
                    events.append(_repeatable(line[6:]))
            return 200, events


def _repeatable(payload):
    if payload.strip() == b"[DONE]":
        return "[DONE]"
    parsed = json.loads(payload)
    return parsed.get("choices", parsed) if isinstance(parsed, dict) else parsed


def make(random):
    def text(words):
        return " ".join(random.choices(SENTENCE.split(), k=words))

    def manner():
        sampled = {
            "temperature": 0.9,
            "top_p": 0.95,
            "frequency_penalty": 0.2,
            "seed": random.getrandbits(32),
        }
        return {"stream": random.random() < 0.5} | random.choice([{"temperature": 0}, sampled])

    def chat(content, tokens, **fields):
        return {"messages": [{"role": "user", "content": content}], "max_tokens": tokens} | manner() | fields

    def native(**parameters):
        parameters |= {
            "max_new_tokens": 24,
            "details": True,
            "do_sample": True,
            "seed": random.getrandbits(32),
        }
        return random.choice(["/generate", "/generate_stream"]), {"inputs": text(8), "parameters": parameters}

    preamble = text(60)
    bad = iter(
        [
            (COMPLETIONS, b'{"prompt": "cut sho'),
            (COMPLETIONS, completion(text(4), 5, temperature=-1)),
            (COMPLETIONS, completion(text(3000), 5)),
            (CHAT, {"messages": []}),
            ("/generate", {"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "(("}}}),
            ("/nowhere", {}),
        ]
    )
    kinds = {
        "short": lambda: (COMPLETIONS, completion(text(5), random.randint(1, 12), **manner())),
        "long prompt": lambda: (COMPLETIONS, completion(text(random.randint(100, 150)), 8, **manner())),
        "long answer": lambda: (COMPLETIONS, completion(text(8), random.randint(80, 160), **manner())),
        "shared prefix": lambda: (CHAT, chat(f"{preamble} {text(4)}", 16, stop=["storm"])),
        "two choices": lambda: (COMPLETIONS, completion(text(8), 12, **manner() | {"n": 2, "stream": False})),
        "TGI": native,
        "regex": lambda: native(grammar={"type": "regex", "value": r"\d{3}-[a-z]{2,8}"}),
        "schema": lambda: (
            CHAT,
            chat(text(6), 40, response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}),
        ),
        "bad": lambda: next(bad),
    }
    drawn = [(kind, *draw()) for kind, draw in kinds.items() for _ in range(OF_EACH_KIND)]
    return [Request(kind, path, body, _is_streamed(path, body)) for kind, path, body in drawn]


def _is_streamed(path, body):
    return path == "/generate_stream" or (isinstance(body, dict) and body.get("stream", False))
