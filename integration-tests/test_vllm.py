"""vLLM's and llama.cpp's command lines and request fields."""

import json
import re
import shlex

import pytest

from harness import DEVICE, SMOL, Server, completion, run
from tiny_models import END, echoed_logprobs

LOOPBACK = ["--host", "127.0.0.1", "--port", 0, "--device", DEVICE]
PROMPT = list(range(5, 25))
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12, "temperature": 0}
# The flags of published `vllm serve` lines, and what a refusal must name. Their models are too large.
RECIPES = [
    ("--tensor-parallel-size 4 --served-model-name qwen3-next", None),
    ("--tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3", None),
    ("-tp 2 --enable-expert-parallel --language-model-only --reasoning-parser qwen3"
     " --enable-prefix-caching", None),
    ("""--tensor-parallel-size 8 --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""
     " --reasoning-parser qwen3", None),
    ("-dp 8 --enable-expert-parallel --mm-encoder-tp-mode data --mm-processor-cache-type shm"
     " --reasoning-parser qwen3 --enable-prefix-caching", "`-dp`.*`--num-shard`"),
    ("--tokenizer_mode mistral --config_format mistral --load_format mistral --enable-auto-tool-choice"
     " --tool-call-parser mistral", None),
    ("--async-scheduling", None),
    ("--tensor-parallel-size 1 --speculative-config.method mtp --speculative-config.num_speculative_tokens 1"
     " --tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice"
     " --served-model-name glm-4.7-flash", None),
    ("--tensor-parallel-size 4 --tool-call-parser glm45 --reasoning-parser glm45 --enable-auto-tool-choice"
     """ --served-model-name glm-4.5v --media-io-kwargs '{"video": {"num_frames": -1}}'""",
     "`--media-io-kwargs`.*`--max-image-tokens`"),
    ("--quantization fp8 --kv-cache-dtype fp8 --max-model-len 131072 --max-num-seqs 1", None),
    ("--enable-auto-tool-choice --tool-call-parser openai --reasoning-parser openai_gptoss"
     " --max-model-len 131072 --enable-prefix-caching", None),
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(("flags", "refusal"), RECIPES)
def test_a_published_line_starts_or_names_what_to_use(flags, refusal):
    line = ["serve", SMOL, *shlex.split(flags), *LOOPBACK]
    if refusal:
        assert re.search(refusal, run(*line).last_line)
        return
    with Server(None, *line) as server:
        assert "five" in server.complete("One, two, three, four,", 3)["text"]


def test_a_line_of_vllms_means_what_it_says_and_other_names_are_a_404(llama):
    flags = "--served-model-name first second -tp 2 --max-model-len 1K --dtype half --seed 0 --enforce-eager"
    with Server(None, "serve", llama, *flags.split(), *LOOPBACK) as server:
        info = server.ok("/info")
        assert (info["num_shard"], info["max_total_tokens"], info["model_dtype"]) == (2, 1024, "float16")
        assert (info["served_model_name"], info["quantization"]) == ("first", None)
        assert [each["id"] for each in server.ok("/v1/models")["data"]] == ["first", "second"]
        assert server.ok("/v1/chat/completions", CHAT | {"model": "second"})["model"] == "first"
        for other in ("third", "tgi", str(llama)):
            assert server.request("/v1/chat/completions", CHAT | {"model": other}).status == 404
        assert "`--seed` is ignored" in server.log and "`-tp 2` is taken as `--num-shard 2`" in server.log
        assert "as `first`: float16, not quantized, with a context of 1024 tokens, in 2 shards" in server.log
        metrics = server.request("/metrics").text
        assert set(re.findall(r"# TYPE (\w+)", metrics)) == set(re.findall(r"# HELP (\w+) \w", metrics))


def test_vllms_variable_keeps_its_line_behind_a_key(llama):
    with Server(None, "serve", llama, *LOOPBACK, env={"VLLM_API_KEY": "sesame"}) as server:
        replies = [server.request("/v1/models", headers=each) for each in ({}, {"x-api-key": "sesame"})]
        assert [reply.status for reply in replies] == [401, 200] and "sesame" not in server.log


def test_min_tokens_holds_back_every_kind_of_end(tiny_server):
    ends = {"ignore_eos": False, "logit_bias": {END: 100}}
    assert len(tiny_server.complete(PROMPT, 9, **ends)["token_ids"]) == 1
    assert tiny_server.complete(PROMPT, 9, min_tokens=4, **ends)["token_ids"].index(END) == 4
    (letter,) = [token["id"] for token in tiny_server.ok("/tokenize", {"inputs": "g"})][1:]
    repeats = {"logit_bias": {letter: 100}, "min_tokens": 3}
    assert tiny_server.complete(PROMPT, 9, stop="g", **repeats)["text"] == "ggg"
    assert tiny_server.complete(PROMPT, 9, stop_token_ids=[letter], **repeats)["token_ids"].index(letter) == 3


def test_a_stop_token_ends_the_answer_and_is_left_out_of_its_text(tiny_server):
    few = {"allowed_token_ids": list(range(64, 90)), "temperature": 5, "seed": 1}
    whole = tiny_server.complete(PROMPT, 30, **few)
    assert set(whole["token_ids"]) <= set(few["allowed_token_ids"]) and len(set(whole["token_ids"])) > 5
    place = whole["token_ids"].index(stop := whole["token_ids"][6])
    stopped = tiny_server.complete(PROMPT, 30, stop_token_ids=[stop], **few)
    assert (stopped["text"], stopped["finish_reason"]) == (whole["text"][:place], "stop")
    kept = tiny_server.complete(PROMPT, 30, stop_token_ids=[stop], include_stop_str_in_output=True, **few)
    assert kept["text"] == whole["text"][: place + 1]


def test_bad_words_and_llama_cpps_bans_never_appear(tiny_server):
    few = {"allowed_token_ids": [64, 65, 66], "temperature": 100, "seed": 1}
    text = tiny_server.complete(PROMPT, 200, **few)["text"]
    assert set(text) == set("abc") and "ab" in text and "cca" in text
    text = tiny_server.complete(PROMPT, 200, bad_words=["ab", "cca"], **few)["text"]
    assert set(text) == set("abc") and "ab" not in text and "cca" not in text
    assert set(tiny_server.complete(PROMPT, 20, logit_bias=[["a", False], [66, False]], **few)["text"]) == {
        "b"
    }
    greedy = tiny_server.complete(PROMPT, 20)["token_ids"]
    assert tiny_server.complete(PROMPT, 20, temperature=3, min_p=1)["token_ids"] == greedy


def test_prompt_logprobs_are_those_of_echo_in_vllms_form(tiny_server):
    expected = echoed_logprobs(tiny_server.complete(PROMPT, 0, echo=True))
    choice = tiny_server.complete(PROMPT, 2, prompt_logprobs=3, logprobs=0)
    first, *others = choice["prompt_logprobs"]
    assert first is None and len(choice["logprobs"]["tokens"]) == 2
    assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [1, 1]
    own = [each[str(id)]["logprob"] for id, each in zip(PROMPT[1:], others, strict=True)]
    assert own == pytest.approx([float(each) for each in expected][-len(own) :])
    assert all({1, 2, 3} <= {token["rank"] for token in each.values()} for each in others)
    chat = tiny_server.ok("/v1/chat/completions", CHAT | {"prompt_logprobs": 0})
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


NESTED = """
# The lexer must not take "ab" for one token.
root ::= item ("," item){0,2}
item ::= "a" "bc" | "ab" "d"
  | "(" root ")" | [^\\x00-w{-\\U0010FFFF] ( | "-")
"""


def is_nested(text):
    while (shorter := re.sub(r"\(#(,#){0,2}\)|abc|abd|[xyz]-?", "#", text)) != text:
        text = shorter
    return re.fullmatch(r"#(,#){0,2}", text)


@pytest.mark.parametrize(
    ("fields", "holds"),
    [
        (
            {"structured_outputs": {"choice": ["a.b", "c|d (#1)", "é&-~"]}},
            ["a.b", "c|d (#1)", "é&-~"].__contains__,
        ),
        ({"guided_choice": ["yes"]}, "yes".__eq__),
        ({"structured_outputs": {"grammar": NESTED}}, is_nested),
        (
            {"grammar": 'root ::= n "\\n\\"" n?\nn ::= [0-9/]{1, 3}'},
            re.compile(r'[\d/]{1,3}\n"[\d/]{0,3}').fullmatch,
        ),
    ],
)
def test_choices_and_grammars_are_enforced(tiny_server, fields, holds):
    texts = set()
    for seed in range(12):
        settings = {"temperature": 20, "seed": seed, "max_tokens": 300} | fields
        texts.add(tiny_server.ok("/v1/completions", {"prompt": PROMPT} | settings)["choices"][0]["text"])
        texts.add(tiny_server.ok("/v1/chat/completions", CHAT | settings)["choices"][0]["message"]["content"])
    assert all(map(holds, texts)), texts
    assert len(texts) > 2 or "guided_choice" in fields


def test_json_object_asks_for_one(tiny_server):
    closing = tiny_server.ok("/tokenize", {"inputs": "}"})[-1]["id"]
    fields = {"structured_outputs": {"json_object": True}, "logit_bias": {closing: 100}, "ignore_eos": False}
    assert json.loads(tiny_server.complete(PROMPT, 30, **fields)["text"]) == {}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"min_tokens": 6}, "`min_tokens` is 6, and the answer may have only 5"),
        ({"stop_token_ids": [10**6]}, "`stop_token_ids` holds the token 1000000"),
        ({"allowed_token_ids": [5], "regex": "a"}, "`allowed_token_ids` cannot go with `regex`"),
        ({"bad_words": [" "]}, "`bad_words` must be"),
        ({"prompt_logprobs": 1, "stream": True}, "`prompt_logprobs` cannot go with `stream`"),
        ({"grammar": "start: WORD"}, "`grammar` cannot be enforced: the grammar is no GBNF"),
        ({"grammar": "root ::= other"}, "has no rule `other`"),
        ({"grammar": 'root ::= ("a"'}, "the parentheses do not match"),
        ({"guided_choice": [1]}, "`guided_choice` needs a list of strings"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny_server, fields, complaint):
    reply = tiny_server.request("/v1/completions", completion(PROMPT, 5, ignore_eos=False) | fields)
    assert reply.status == 422 and complaint in reply.json["error"]["message"]
