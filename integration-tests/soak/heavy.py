"""The heaviest legal requests. Each must get its right answer, a 429, or a refusal that names its limit."""

import json

from harness import completion
from soak.mix import CHAT, COMPLETIONS, SENTENCE, Request
from soak.models import MAX_CHOICES, MAX_TOKENS

# The server's defaults.
MAX_BODY_BYTES, MAX_GRAMMAR_BYTES, MAX_TOP_TOKENS, MAX_STOPS, MAX_PROMPTS = 32 << 20, 1 << 20, 32, 256, 2048


def make(random):
    def ids(count):
        return random.choices(range(3, 250), k=count)

    def text(size):
        return f"{SENTENCE} " * (size // (len(SENTENCE) + 1))

    def chat(messages, **fields):
        return CHAT, {"messages": messages, "max_tokens": 16, "temperature": 0} | fields

    def under(kind, value):
        return COMPLETIONS, {
            "prompt": "a",
            "max_tokens": 16,
            "seed": 1,
            "response_format": {"type": kind, "value": value},
        }

    def wide(count):
        return {
            "type": "object",
            "properties": {f"key_{n}": {"type": "string", "maxLength": 9} for n in range(count)},
        }

    hello = [{"role": "user", "content": "Hello"}]
    tools = [
        {"type": "function", "function": {"name": f"tool_{n}", "parameters": wide(40)}} for n in range(100)
    ]
    scored = {"echo": True, "logprobs": MAX_TOP_TOKENS}
    kinds = {
        "big body": (COMPLETIONS, completion("Hello", 4, user=text(MAX_BODY_BYTES // 8))),
        "biggest body": (COMPLETIONS, completion("Hello", 4, user=text(MAX_BODY_BYTES - 1000))),
        "longest prompt": (COMPLETIONS, completion(ids(MAX_TOKENS - 4), 4)),
        "million token ids": (COMPLETIONS, completion(ids(1_000_000), 4)),
        "most prompts": (COMPLETIONS, completion([ids(100)] * MAX_PROMPTS, 1)),
        "over-long text": (COMPLETIONS, completion(text(1_000_000), 4)),
        "over-long word": ("/generate", {"inputs": "a" * (MAX_BODY_BYTES // 4)}),
        "text to tokenize": ("/tokenize", {"inputs": text(50_000)}),
        "many messages": chat(hello * 20_000),
        "most choices": (COMPLETIONS, completion(ids(300), 12, n=MAX_CHOICES, temperature=1, seed=1)),
        "echo": (COMPLETIONS, completion(ids(MAX_TOKENS - 4), 4, **scored)),
        "echo for each choice": (COMPLETIONS, completion(ids(200), 2, n=MAX_CHOICES, **scored)),
        "most stop strings": chat(hello, stop=[f"{n} {text(1000)}" for n in range(MAX_STOPS)], stream=True),
        "optional regex": under("regex", "a?" * 16_000),
        "longest regex": under("regex", "|".join(f"word{n:07}" for n in range(MAX_GRAMMAR_BYTES // 12))),
        "wide schema": under("json", wide(700)),
        "widest schema": under("json", wide(MAX_GRAMMAR_BYTES // 52)),
        "many tools": chat(hello, tools=tools, tool_choice="required"),
    }
    return [
        Request(kind, path, json.dumps(body).encode(), is_streamed=body.get("stream", False), is_heavy=True)
        for kind, (path, body) in kinds.items()
    ]
