"""Other people's clients and tools, unchanged, against SmolLM2."""

import json
import re
from enum import Enum
from importlib.metadata import version

import huggingface_hub
import openai
import pydantic
import pytest
from huggingface_hub import errors

from harness import SMOL, Server, completion, wait_until
from outside_tools import SCRIPTS, python_environment, succeed

pytestmark = [pytest.mark.slow, pytest.mark.hub, pytest.mark.filterwarnings("ignore:deprecated")]

KEY, LIMIT = "sesame", 8
PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class City(Enum):
    PARIS = "Paris"
    TOKYO = "Tokyo"


class Weather(pydantic.BaseModel):
    """Tells the temperature in a city."""

    city: City


class Answer(pydantic.BaseModel):
    capital: City
    country: str = pydantic.Field(max_length=12)
    is_in_europe: bool | None


@pytest.fixture(scope="module")
def server():
    flags = ["--api-key", KEY, "--enable-prefill-logprobs", "--max-concurrent-requests", LIMIT]
    with Server(SMOL, *flags, "--dtype", "float32") as server:
        yield server
        assert server.status()["restarts"] == 0


@pytest.fixture
def overloaded(server):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    with server.held():
        filling = server.send("/v1/completions", completion("Hi", 50, n=LIMIT), headers)
        wait_until(lambda: server.open_generations() == LIMIT)
        yield server
        filling.close()
        wait_until(lambda: server.open_generations() == 0)


def hub_client(server: Server, key: str = KEY) -> huggingface_hub.InferenceClient:
    return huggingface_hub.InferenceClient(base_url=server.url, api_key=key)


def openai_client(server: Server, key: str = KEY) -> openai.OpenAI:
    # Strict, so that a reply which does not fit the client's own types fails.
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )


def test_inference_client_generates(server):
    client, asked = hub_client(server), {"max_new_tokens": 6, "return_full_text": False}
    whole = client.text_generation(PROMPT, details=True, decoder_input_details=True, top_n_tokens=2, **asked)
    assert "Paris" in whole.generated_text
    assert "".join(token.text for token in whole.details.prefill) == PROMPT
    assert [top[0]["id"] for top in whole.details.top_tokens] == [token.id for token in whole.details.tokens]
    assert "".join(client.text_generation(PROMPT, stream=True, **asked)) == whole.generated_text
    *_, last = client.text_generation(PROMPT, stream=True, details=True, stop=["Paris"], **asked)
    assert (last.generated_text, last.details.finish_reason) == (" Paris", "stop_sequence")
    assert re.fullmatch(
        r" \d{3}", client.text_generation(PROMPT, grammar={"type": "regex", "value": " [0-9]{3}"}, **asked)
    )


def test_inference_client_chats(server):
    client, asked = hub_client(server), {"messages": QUESTION, "temperature": 0, "max_tokens": 60}
    said = client.chat_completion(**asked).choices[0].message.content
    chunks = list(client.chat_completion(**asked, stream=True, stream_options={"include_usage": True}))
    assert "Paris" in said == "".join(chunk.choices[0].delta.content for chunk in chunks[:-1])
    assert chunks[-1].usage.completion_tokens == len(chunks) - 1
    format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": Answer.model_json_schema()}}
    assert Answer.model_validate_json(
        client.chat_completion(**asked, response_format=format).choices[0].message.content
    )
    tools = [openai.pydantic_function_tool(Weather)]
    (call,) = (
        client.chat_completion(**asked, tools=tools, tool_choice="Weather").choices[0].message.tool_calls
    )
    assert Weather.model_validate_json(call.function.arguments)


@pytest.mark.parametrize("stream", [False, True])
def test_each_client_raises_its_own_errors(overloaded, stream):
    hub, client = hub_client(overloaded), openai_client(overloaded)
    chat = {"model": "any", "messages": QUESTION, "stream": stream}
    with pytest.raises(errors.ValidationError, match="`temperature` must be"):
        hub.text_generation(PROMPT, temperature=-1, stream=stream)
    with pytest.raises(errors.OverloadedError):
        hub.text_generation(PROMPT, stream=stream)
    with pytest.raises(errors.HfHubHTTPError, match="`top_p` must be"):
        hub.chat_completion(**chat, top_p=3)
    with pytest.raises(errors.HfHubHTTPError, match="401"):
        hub_client(overloaded, "wrong").chat_completion(**chat)
    with pytest.raises(openai.UnprocessableEntityError, match="`verbosity` is not supported"):
        client.chat.completions.create(**chat, verbosity="high")
    with pytest.raises(openai.RateLimitError):
        client.completions.create(model="any", prompt=PROMPT, stream=stream)
    with pytest.raises(openai.AuthenticationError):
        openai_client(overloaded, "wrong").chat.completions.create(**chat)


def test_openai_completes_and_parses(server):
    client, asked = openai_client(server), {"model": "any", "temperature": 0}
    whole = client.completions.create(
        **asked, prompt=PROMPT, max_tokens=6, n=2, logprobs=2, stop=".", user="me"
    )
    assert [(choice.text, choice.finish_reason) for choice in whole.choices] == [(" Paris", "stop")] * 2
    assert client.models.retrieve(SMOL).id == SMOL
    parsed = (
        client.chat.completions.parse(**asked, messages=QUESTION, response_format=Answer)
        .choices[0]
        .message.parsed
    )
    with client.chat.completions.stream(**asked, messages=QUESTION, response_format=Answer) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert parsed.capital is City.PARIS


@pytest.mark.parametrize("stream", [False, True])
def test_openai_runs_a_tool_loop(server, stream):
    def turn(tool_choice: str):
        asked = {"model": "any", "messages": messages, "tools": tools, "tool_choice": tool_choice}
        asked |= {"temperature": 0, "max_tokens": 60}
        if not stream:
            return client.chat.completions.parse(**asked).choices[0]
        with client.chat.completions.stream(**asked) as events:
            return events.get_final_completion().choices[0]

    client, tools = openai_client(server), [openai.pydantic_function_tool(Weather)]
    messages = [{"role": "user", "content": "What is the temperature in Tokyo?"}]
    called = turn("required")
    (call,) = called.message.tool_calls
    assert (called.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city=City.TOKYO))
    messages += [
        called.message,
        {"role": "tool", "tool_call_id": call.id, "content": "It is 37 degrees in Tokyo."},
    ]
    answered = turn("none")
    assert (answered.finish_reason, "37" in answered.message.content) == ("stop", True)


def test_the_text_generation_client(server, request):
    python = python_environment("text-generation", "text-generation==0.7.0") / "python"
    succeed(python, SCRIPTS / "text_generation_client.py", server.url, KEY, "free")
    succeed(
        python, SCRIPTS / "text_generation_client.py", request.getfixturevalue("overloaded").url, KEY, "full"
    )


def test_lm_eval_scores_as_it_does_through_transformers(server, tmp_path):
    def evaluate(model: str, arguments: str) -> dict[str, list]:
        flags = ["--tasks", "facts,facts_written", "--include_path", ".", "--batch_size", 4, "--log_samples"]
        command = [lm_eval, "--model", model, "--model_args", arguments, "--device", "cpu", *flags]
        succeed(
            "env",
            f"OPENAI_API_KEY={KEY}",
            f"HF_DATASETS_CACHE={tmp_path}",
            "HF_DATASETS_OFFLINE=1",
            *command,
            "--output_path",
            tmp_path / model,
            cwd=SCRIPTS / "lm_eval",
        )
        files = sorted((tmp_path / model).rglob("samples_*.jsonl"))
        rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        chosen = [row for row in rows if "acc" in row]
        return {
            "scores": [row.get("acc", row.get("exact_match")) for row in rows],
            "logprobs": [float(logprob) for row in chosen for logprob, _ in row["filtered_resps"]],
            "greedy": [greedy for row in chosen for _, greedy in row["filtered_resps"]],
            "written": [row["filtered_resps"] for row in rows if "exact_match" in row],
        }

    same = [f"{name}=={version(name)}" for name in ("torch", "transformers")]
    lm_eval = python_environment("lm-eval", "lm-eval[api]", "accelerate", *same) / "lm_eval"
    ours = evaluate("local-completions", f"model={SMOL},base_url={server.url}/v1/completions,max_retries=1")
    theirs = evaluate("hf", f"pretrained={SMOL},dtype=float32")
    error = max(
        abs(one - other) for one, other in zip(ours.pop("logprobs"), theirs.pop("logprobs"), strict=True)
    )
    print(f"{sum(ours['scores'])} of {len(ours['scores'])} are right; log-likelihoods differ by {error:.1e}")
    assert ours == theirs
    assert 0 < sum(ours["scores"]) < len(ours["scores"])
    assert error < 1e-3


def test_schemathesis_finds_no_server_error(llama, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    schemathesis = python_environment("schemathesis", "schemathesis") / "schemathesis"
    with Server(llama, "--max-total-tokens", 200, "--enable-prefill-logprobs") as server:
        flags = ["--url", server.url, "--checks", checks, "--max-examples", 40, "--seed", 1, "--no-color"]
        print(succeed(schemathesis, "run", f"{server.url}/api-doc/openapi.json", *flags, cwd=tmp_path))
        assert server.metric("tgi_request_success") > 100
        assert server.status()["restarts"] == 0
        assert "panicked" not in server.log
