"""Embeddings and reranking, against sentence-transformers."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import openai
import pytest
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

import families
import tiny_models
from harness import Server, model_flags, run, wait_until
from outside_tools import SCRIPTS, frameworks_python, succeed

slow, hub = pytest.mark.slow, pytest.mark.hub
MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Cats eat fish.",
    "  A lighthouse keeper's evening begins long before dark; she trims the wick and winds the clockwork.\n",
    "Straße, CAFÉ, 東京 and 🙂",
    "a",
    "The harbour was quiet. " * 4,
]
LONG = "The tide came in over the flats, and went out again. " * 90
QUERY = "What do cats eat?"


def embed(server, texts, **fields):
    return np.array(
        [each["embedding"] for each in server.ok("/v1/embeddings", {"input": texts} | fields)["data"]]
    )


def scores(server, documents, query=QUERY, **fields):
    results = server.ok("/v1/rerank", {"query": query, "documents": documents} | fields)["results"]
    assert [each["relevance_score"] for each in results] == sorted(
        (each["relevance_score"] for each in results), reverse=True
    )
    return np.array([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])


def assert_close(found, expected):
    print(f"the largest error is {np.abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def minilm():
    with Server(MINILM, "--num-shard", 2, "--max-concurrent-requests", 8) as server:
        yield server


@hub
def test_minilm_matches_and_the_openai_client_reads_it(minilm):
    reference = st.SentenceTransformer(MINILM, device="cpu")
    with openai.OpenAI(base_url=f"{minilm.url}/v1", api_key="unused") as client:
        reply = client.embeddings.create(model="any", input=TEXTS)
    assert_close(np.array([each.embedding for each in reply.data]), reference.encode(TEXTS))
    own_ids = reference.tokenizer(TEXTS)["input_ids"]
    assert reply.usage.prompt_tokens == sum(map(len, own_ids))
    assert_close(embed(minilm, own_ids), reference.encode(TEXTS))
    assert_close(embed(minilm, [LONG, ""], truncate=True), reference.encode([LONG, ""]))
    assert_close(
        embed(minilm, TEXTS, dimensions=9), reference.encode(TEXTS, truncate_dim=9, normalize_embeddings=True)
    )
    assert_close(scores(minilm, TEXTS), reference.encode(TEXTS) @ reference.encode(QUERY))
    # These are OpenAI's tokens of the text.
    assert_close(embed(minilm, [15339, 1917, 0]), reference.encode(["hello world!"]))


@hub
def test_an_embedding_has_the_same_bits_among_others_and_through_a_kill(minilm):
    alone = np.concatenate([embed(minilm, text) for text in TEXTS])
    with ThreadPoolExecutor(1) as pool:
        pid = minilm.shard_pid(0)
        os.kill(pid, signal.SIGSTOP)
        many = pool.submit(embed, minilm, TEXTS * 100)
        wait_until(minilm.open_generations)
        os.kill(pid, signal.SIGKILL)
        assert np.array_equal(many.result(), np.tile(alone, (100, 1)))


@hub
@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "`input[1]` has 1172 tokens, and may have at most 256"),
        ("/v1/embeddings", {"input": []}, "`input` must not be empty"),
        ("/v1/embeddings", {"input": ["a", 3]}, "`input` must be a string"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "--max-client-batch-size"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "`dimensions` must be from 1 to 384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "`encoding_format`"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "other"}, "`prompt_name`"),
        ("/v1/embeddings", {"input": "a", "truncation_side": "left"}, "`truncation_side`"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "the 2 tokens that the model adds"),
        ("/v1/rerank", {"query": "a"}, "`documents` is required"),
        ("/v1/completions", {"prompt": "a"}, "use /v1/embeddings"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "use /v1/embeddings"),
        ("/generate", {"inputs": "a"}, "use /v1/embeddings"),
    ],
    ids=range(13),
)
def test_a_refusal_names_its_cause(minilm, route, body, cause):
    refusal = minilm.request(route, body)
    assert (refusal.status // 100, cause in refusal.text) == (4, True), refusal.text


def test_a_model_that_generates_gives_no_embeddings(tiny_server):
    assert "--pooling" in tiny_server.request("/v1/embeddings", {"input": "a"}).text


@slow
@hub
def test_langchains_client_works_unchanged(minilm):
    found = json.loads(succeed(frameworks_python(), SCRIPTS / "embed_with_langchain.py", minilm.url, *TEXTS))
    assert_close(np.array(found), embed(minilm, [*TEXTS, TEXTS[0]]))


@slow
@hub
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("intfloat/e5-small-v2", []),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", ["--num-shard", 3]),
        ("FacebookAI/xlm-roberta-base", ["--pooling", "mean"]),
    ],
)
def test_trained_encoders_match(model, flags):
    texts = [*TEXTS, LONG]
    expected = st.SentenceTransformer(model, device="cpu").encode(texts, normalize_embeddings=True)
    with Server(model, "--dtype", "float32", *flags) as server:
        assert_close(embed(server, texts, truncate=True, normalize=True), expected)


@slow
@hub
@pytest.mark.parametrize("shards", [1, 3])
def test_a_trained_cross_encoder_matches(shards):
    reference = st.CrossEncoder(RERANKER, device="cpu")
    with Server(RERANKER, "--num-shard", shards) as server:
        assert_close(scores(server, TEXTS), reference.predict([(QUERY, text) for text in TEXTS]))
        assert_close(
            scores(server, [LONG, "a"], LONG, truncate=True), reference.predict([(LONG, LONG), (LONG, "a")])
        )
        (best,) = server.ok("/rerank", {"query": QUERY, "texts": TEXTS[::-1], "top_n": 1})["results"]
        assert (best["index"], best["document"]) == (4, {"text": TEXTS[0]})
        assert (
            "`documents[0]` has" in server.request("/v1/rerank", {"query": QUERY, "documents": [LONG]}).text
        )
        assert "use /v1/rerank" in server.request("/v1/embeddings", {"input": "a"}).text


def tiny_embedder(folder, family, mode, dense=False, **pooling):
    if family == "bert":
        sizes = {"hidden_size": 42, "num_attention_heads": 6, "intermediate_size": 31, "num_hidden_layers": 2}
        config = transformers.BertConfig(vocab_size=263, **sizes)
        base = tiny_models.save(config, folder / "base", torch.float32, "1GB", transformers.AutoModel)
    else:
        base = families.make(family, folder / "base")
    tiny_models.edit_json(
        base / "tokenizer_config.json",
        chat_template=None,
        pad_token="</s>",
        tokenizer_class="PreTrainedTokenizerFast",
    )
    stack = [modules.Transformer(str(base), max_seq_length=200)]
    stack.append(modules.Pooling(stack[0].get_embedding_dimension(), mode, **pooling))
    stack += [modules.Dense(stack[1].get_embedding_dimension(), 13), modules.Normalize()] if dense else []
    prompts = {"query": "Find: ", "document": "Text: "}
    st.SentenceTransformer(modules=stack, prompts=prompts, device="cpu").save(str(folder / "model"))
    return folder / "model", st.SentenceTransformer(str(folder / "model"), device="cpu")


@slow
@pytest.mark.parametrize(
    ("family", "mode", "options", "kernels"),
    [
        ("qwen3", "lasttoken", {"dense": True}, "native"),
        ("qwen2", "mean", {"include_prompt": False}, "native"),
        ("mistral", ["weightedmean", "max"], {}, "reference"),
        ("bert", "cls", {"dense": True}, "triton"),
    ],
)
def test_pooling_prompts_and_dense_layers_come_from_the_files(tmp_path, family, mode, options, kernels):
    if kernels == "triton" and not find_spec("triton"):
        pytest.skip("Triton is not installed")
    model, reference = tiny_embedder(tmp_path, family, mode, **options)
    flags = ["--num-shard", 2, "--kernels", kernels, "--max-batch-prefill-tokens", 37, "--max-batch-size", 4]
    with Server(model, *flags) as server:
        assert_close(embed(server, TEXTS), reference.encode(TEXTS, batch_size=1))
        for _ in ("computed", "cached where the pooling allows"):
            assert_close(
                embed(server, TEXTS[:2], input_type="query"), reference.encode_query(TEXTS[:2], batch_size=1)
            )
        assert_close(embed(server, "a", prompt_name="document"), reference.encode_document(["a"]))


PAIR_TEMPLATE = (
    "{% set asked = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first %}"
    "<s>{{ asked | default('Does it answer?') }}"
    "{% for message in messages if message.role in ['query', 'document'] %}"
    " [{{ message.role }}] {{ message.content }}{% endfor %}</s>Answer:"
)


@slow
def test_a_yes_or_no_reranker_scores_its_two_tokens_after_its_prompt(tmp_path):
    model = families.make("qwen3", tmp_path)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {"yes": vocabulary.pop("ÿ"), "no": vocabulary.pop("þ")}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "`query` and `document`" in run("check", *model_flags(model, "--pooling", "yes-no")).stderr
    (model / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    reference, tokenizer = tiny_models.Reference(model), tiny_models.tokenizer_of(model)

    def expected(document, instruction="Does it answer?"):
        text = f"{instruction} [query] {QUERY} [document] {document}"
        own = tokenizer.encode(text, split_special_tokens=True)
        logprobs = reference.distributions(own + tokenizer.encode("</s>Answer:", add_special_tokens=False))[
            -1
        ]
        return logprobs[[vocabulary["yes"], vocabulary["no"]]].softmax(0)[0].item()

    documents = [*TEXTS, "It ends here.</s>Answer:"]
    with Server(model, "--pooling", "yes-no", "--num-shard", 2) as server:
        assert_close(scores(server, documents), np.array([expected(each) for each in documents]))
        assert_close(scores(server, ["b"], instruction="Judge."), expected("b", "Judge."))
        kept = 100 - len(tokenizer.encode(f"Does it answer? [query] {QUERY} [document] </s>Answer:"))
        assert_close(scores(server, [LONG], truncate_prompt_tokens=100), expected(LONG[:kept]))


@slow
@hub
def test_a_batch_file_may_ask_for_embeddings(tmp_path, minilm):
    lines = [{"input": TEXTS[0]}, {"custom_id": "b", "url": "/v1/embeddings", "body": {"input": TEXTS[:2]}}]
    (tmp_path / "in").write_text("".join(json.dumps(line) + "\n" for line in lines))
    ended = run("generate", *model_flags(MINILM), "--input", tmp_path / "in", "--output", tmp_path / "out")
    assert ended.status == 0, ended.stderr
    plain, wrapped = map(json.loads, (tmp_path / "out").read_text().splitlines())
    found = [each["embedding"] for reply in (plain, wrapped["response"]["body"]) for each in reply["data"]]
    assert_close(np.array(found), embed(minilm, [TEXTS[0], *TEXTS[:2]]))
