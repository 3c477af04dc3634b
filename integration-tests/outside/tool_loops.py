"""LangChain, pydantic-ai and openai-agents each run two tools and get a plain answer, unaided."""

import os
import sys

# Else the agents library sends its traces to OpenAI.
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

import agents
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "What is the weather in Oslo, and what time is it there?"
SAMPLING = {"temperature": 0, "max_tokens": 150}
(url,) = sys.argv[1:]
address = {"base_url": f"{url}/v1", "api_key": "unused"}
called = set()


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    called.add(("weather", city))
    return "17 degrees and cloudy"


def get_time(city: str) -> str:
    """Get the current time in a city."""
    called.add(("time", city))
    return "09:41"


def with_langchain() -> str:
    agent = create_agent(ChatOpenAI(model="any", **address, **SAMPLING), [get_weather, get_time])
    state = agent.invoke({"messages": [("user", QUESTION)]}, {"recursion_limit": 8})
    return state["messages"][-1].content


def with_pydantic_ai() -> str:
    model = OpenAIChatModel("any", provider=OpenAIProvider(**address))
    agent = pydantic_ai.Agent(model, tools=[get_weather, get_time], model_settings=SAMPLING)
    return agent.run_sync(QUESTION, usage_limits=pydantic_ai.UsageLimits(request_limit=4)).output


def with_openai_agents() -> str:
    agent = agents.Agent(
        name="any",
        model=agents.OpenAIResponsesModel("any", AsyncOpenAI(**address)),
        tools=[agents.function_tool(get_weather), agents.function_tool(get_time)],
        model_settings=agents.ModelSettings(**SAMPLING),
    )
    return agents.Runner.run_sync(agent, QUESTION, max_turns=4).final_output


failed = []
for loop in (with_langchain, with_pydantic_ai, with_openai_agents):
    called.clear()
    answer = loop()
    print(f"{loop.__name__}: called {sorted(called)} and answered {answer!r}", flush=True)
    is_plain = "17" in answer and "9:41" in answer and not set(answer) & set("<{")
    if called != {("weather", "Oslo"), ("time", "Oslo")} or not is_plain:
        failed.append(loop.__name__)
assert not failed, failed
