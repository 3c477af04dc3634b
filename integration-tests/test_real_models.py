"""SmolLM2 and GPT-2 from the hub, against transformers."""

from functools import cache

import openai
import pytest
import torch
import transformers

from harness import GPT2, SMOL, Server, Stream, in_parallel
from outside_tools import SCRIPTS, frameworks_python, succeed
from tiny_models import Reference, assert_matches, assert_within_twice_transformers

pytestmark = pytest.mark.hub

TEXT = (
    "A lighthouse keeper's evening begins long before dark. She trims the wick, winds the clockwork that "
    "turns the lens, and writes the weather in the log: wind south-west, 14 knots; café closed; "
    "visibility good. Then"
)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
reference = cache(Reference)
tokenizer = cache(transformers.AutoTokenizer.from_pretrained)


@pytest.mark.parametrize(
    ("model", "shards", "collective"),
    [
        pytest.param(SMOL, 1, "auto", marks=pytest.mark.slow),
        (SMOL, 2, "auto"),
        pytest.param(SMOL, 3, "auto", marks=pytest.mark.slow),
        pytest.param(SMOL, 2, "gloo", marks=pytest.mark.slow),
        pytest.param(GPT2, 1, "auto", marks=pytest.mark.slow),
        pytest.param(GPT2, 5, "auto", marks=pytest.mark.slow),
    ],
)
def test_float32_matches_transformers(model, shards, collective):
    prompt = tokenizer(model).encode(TEXT)
    with Server(model, "--dtype", "float32", "--num-shard", shards, "--collective", collective) as server:
        assert_matches(server, reference(model), prompt, 24)
        assert server.complete(TEXT, 24)["text"] == tokenizer(model).decode(
            reference(model).greedy(prompt, 24)
        )
        status = server.status()
    assert status["collective"] == ("none" if shards == 1 else "shm" if collective == "auto" else collective)
    shares = [
        shard["weight_bytes"] / (4 * reference(model).model.num_parameters()) for shard in status["shards"]
    ]
    print(f"the largest share is {max(shares) * shards:.3f}/N")
    assert sum(shares) >= 1
    assert max(shares) <= 1.3 / shards


@pytest.fixture(scope="module")
def smol():
    with Server(SMOL, "--num-shard", 2) as server:
        yield server


def test_the_default_dtype_errs_at_most_twice_as_much_as_transformers(smol):
    assert smol.ok("/info")["model_dtype"] == "bfloat16"
    assert set(smol.status()["kernels"].values()) == {"native"}
    assert_within_twice_transformers(smol, SMOL, torch.bfloat16, tokenizer(SMOL).encode(TEXT))


def test_the_openai_client_chats(smol):
    client = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="unused", max_retries=0)
    asked = {"model": "any", "messages": QUESTION, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"
    prompt = tokenizer(SMOL).apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert whole.usage.prompt_tokens == len(prompt)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.role == "assistant"
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].logprobs == whole.choices[0].logprobs
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16
    assert [model.id for model in client.models.list()] == [SMOL]
    with pytest.raises(openai.UnprocessableEntityError) as refusal:
        client.chat.completions.create(**asked, top_p=2)
    assert refusal.value.param == "top_p"


def test_a_stop_string_that_ends_inside_a_token(smol):
    chat = {"messages": QUESTION, "temperature": 0, "stop": ["never", "ital of Fr"]}
    assert smol.ok("/v1/chat/completions", chat)["choices"][0]["message"]["content"] == "The cap"
    deltas = [
        choice["delta"]
        for (choice,) in Stream(smol.send("/v1/chat/completions", chat | {"stream": True})).choices()
    ]
    assert [delta["content"] for delta in deltas] == ["The", " cap", "", ""]


def test_bits_do_not_depend_on_company_chunks_or_preemption(smol):
    def answers(server, neighbours):
        """Ours are the youngest, and so the first to be preempted."""
        with server.held():
            others = [
                server.stream(TEXT[: 10 + 3 * index], 40, temperature=1, seed=index)
                for index in range(neighbours)
            ]
            ours = [server.stream(TEXT, 40, echo=True, logprobs=3, **fields) for fields in (greedy, seeded)]
        return in_parallel(Stream.choices, ours + others)[:2]

    greedy, seeded = (
        {},
        {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "presence_penalty": 0.3, "seed": 7},
    )
    alone = [smol.stream(TEXT, 40, echo=True, logprobs=3, **fields).choices() for fields in (greedy, seeded)]
    assert alone[0] != alone[1]
    assert answers(smol, neighbours=15) == alone
    assert smol.metric("shardline_prefill_chunks_total") == smol.metric("shardline_preemptions_total") == 0

    with Server(
        SMOL, "--num-shard", 2, "--max-batch-prefill-tokens", 7, "--max-batch-total-tokens", 160
    ) as tight:
        assert tight.stream(TEXT, 40, echo=True, logprobs=3).choices() == alone[0]
        assert tight.metric("shardline_prefill_chunks_total") >= 7
        assert tight.metric("shardline_preemptions_total") == 0
        # The two do not fit side by side to the end, so whichever came second is preempted.
        for first, second in ((0, 1), (1, 0)):
            preemptions = tight.metric("shardline_preemptions_total")
            with tight.held():
                pair = {
                    at: tight.stream(TEXT, 40, echo=True, logprobs=3, **(greedy, seeded)[at])
                    for at in (first, second)
                }
            assert [pair[at].choices() for at in (0, 1)] == alone
            assert tight.metric("shardline_preemptions_total") > preemptions


@pytest.mark.slow
def test_agent_frameworks_finish_a_loop_of_two_tools():
    """This model was trained to call tools, but its template shows nothing of them."""
    python = frameworks_python()
    with Server("HuggingFaceTB/SmolLM2-1.7B-Instruct", "--quantize", "int8") as server:
        assert set(server.status()["kernels"].values()) == {"native"}
        succeed(python, SCRIPTS / "tool_loops.py", server.url)
