"""LiteLLM and LangChain each take a conversation that is too long for an overflow, on every route."""

import os
import sys
from collections.abc import Callable
from functools import partial

# Else LiteLLM fetches these two lists from the internet.
os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True")

import litellm
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

(url,) = sys.argv[1:]
litellm.suppress_debug_info = True
missed = []


def expect(kind: type[Exception], label: str, call: Callable[[], object]) -> None:
    try:
        list(call())
        missed.append(f"{label}: served")
    except kind:
        pass
    except Exception as error:
        missed.append(f"{label}: {error!r}")


shared = {"model": "any", "api_key": "unused", "max_retries": 0, "max_tokens": 4000}
models = {
    "chat": ChatOpenAI(base_url=f"{url}/v1", **shared),
    "responses": ChatOpenAI(base_url=f"{url}/v1", use_responses_api=True, **shared),
    "messages": ChatAnthropic(base_url=url, **shared),
}
# The second fits, but leaves too little room for the answer.
for length in (3000, 1200):
    messages = [{"role": "user", "content": "~" * length}]
    for route, model in models.items():
        for call in (model.invoke, model.stream):
            expect(
                ContextOverflowError, f"LangChain {route} {call.__name__} {length}", partial(call, messages)
            )
    for provider, base in (("openai", f"{url}/v1"), ("hosted_vllm", f"{url}/v1"), ("anthropic", url)):
        for stream in (False, True):
            asked = shared | {"model": f"{provider}/any", "api_base": base, "stream": stream}
            call = partial(litellm.completion, messages=messages, **asked)
            expect(litellm.ContextWindowExceededError, f"LiteLLM {provider} {stream=} {length}", call)
    asked = {"model": "openai/any", "api_base": f"{url}/v1", "api_key": "unused", "max_output_tokens": 4000}
    call = partial(litellm.responses, input=messages, **asked)
    expect(litellm.ContextWindowExceededError, f"LiteLLM responses {length}", call)
assert not missed, "\n".join(missed)
