"""Whoever proposes the draft tokens, no bit of an answer changes."""

import json
import os
import signal

import pytest

import families
import gguf_files
import tiny_adapters
import tiny_drafts
import tiny_models
from harness import Server, completion, in_parallel, model_flags, run

GUESSED, ACCEPTED = "shardline_guessed_tokens_total", "shardline_accepted_guesses_total"
# A strong bias makes a random draft agree with a random model, though not always.
FEW = {"logit_bias": {"70": 30, "71": 28}}
PROMPT = list(range(5, 45))
GRAMMAR = {"ignore_eos": False, "response_format": {"type": "regex", "value": "([gh]{3,6}-[a-c]){6}"}}
SETTINGS = [FEW, FEW | {"temperature": 2, "seed": 5}, FEW | {"frequency_penalty": 0.3}]
SETTINGS += [{"temperature": 1, "seed": 1}, FEW | GRAMMAR, FEW | GRAMMAR | {"temperature": 2, "seed": 7}]
SETTINGS += [FEW | GRAMMAR | {"frequency_penalty": 0.3}]


def answer(server, fields, prompt=PROMPT):
    (choice,) = server.ok("/v1/completions", completion(prompt, 40, **fields))["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def deployment(name, proposer, folder):
    model = (tiny_drafts.with_mtp if proposer == "mtp" else families.make)(name, folder / "model")
    drafts = {
        "self": lambda: "self",
        "assistant": lambda: tiny_drafts.assistant(folder / "draft"),
        "draft_model": lambda: tiny_models.llama(folder / "draft"),
    }
    return model, ["--draft-model", drafts[proposer]()] if proposer in drafts else []


@pytest.mark.parametrize(
    ("name", "proposer", "depth"),
    [
        ("qwen3_5", "mtp", 3),
        ("mistral", "draft_model", 4),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("qwen3_5", "ngrams", 3),
                ("qwen3_5", "self", 20),
                ("qwen3_5", "draft_model", 3),
                ("gemma4", "assistant", 3),
                ("glm4_moe", "mtp", 2),
                ("deepseek_v3", "mtp", "auto"),
                ("deepseek_v32", "mtp", 2),
                ("deepseek_v4", "mtp", 3),
                ("deepseek_v4", "ngrams", 3),
            ]
        ),
    ],
)
def test_answers_keep_their_bits_alone_together_and_through_a_kill(tmp_path, name, proposer, depth):
    model, flags = deployment(name, proposer, tmp_path)
    with Server(model, "--num-shard", 2) as plain:
        expected = [answer(plain, fields) for fields in SETTINGS]
        turn = [*PROMPT, *expected[1][0], 9]
        next_turn = answer(plain, {}, turn)
    with Server(model, "--num-shard", 2, "--speculate", depth, *flags) as server:
        for fields, alone in zip(SETTINGS, expected, strict=True):
            before = server.metric(ACCEPTED)
            assert answer(server, fields) == alone
            assert depth == "auto" or "logit_bias" not in fields or server.metric(ACCEPTED) > before
        assert in_parallel(lambda fields: answer(server, fields), SETTINGS) == expected
        assert answer(server, {}, turn) == next_turn
        # A draft is about as dear as so small a model, so `auto` may do without.
        assert depth == "auto" or server.metric(GUESSED) > server.metric(ACCEPTED)

        with server.held():
            streams = [server.stream(PROMPT, 40, **fields) for fields in SETTINGS]
        streams[1].read(3)
        with server.held():
            os.kill(server.shard_pid(1), signal.SIGKILL)
        for stream, (ids, logprobs) in zip(streams, expected, strict=True):
            choices = [choice for (choice,) in stream.choices() if choice["token_ids"]]
            assert [token for each in choices for token in each["token_ids"]] == ids
            assert [value for each in choices for value in each["logprobs"]["token_logprobs"]] == logprobs
        server.wait_for_restarts(1)


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["self", "another"])
def test_adapters_keep_their_bits_beside_a_draft(llama, tmp_path, draft):
    tiny_adapters.make(llama, tmp_path, target_modules="all-linear")
    flags = ["--num-shard", 2, "--lora-adapters", f"tuned={tmp_path}"]
    requests = [fields | {"model": name} for fields in SETTINGS for name in ("tuned", str(llama))]
    with Server(llama, *flags) as plain:
        expected = [answer(plain, fields) for fields in requests]
    with Server(
        llama, *flags, "--speculate", 3, "--draft-model", llama if draft == "another" else draft
    ) as server:
        assert [answer(server, fields) for fields in requests] == expected
        assert in_parallel(lambda fields: answer(server, fields), requests) == expected
        assert expected[0] != expected[1] and server.metric(ACCEPTED) > 0


@pytest.mark.slow
def test_a_gguf_file_drafts_for_the_checkpoint_that_it_was_made_from(tmp_path):
    model = gguf_files.llama(tmp_path / "model")
    draft = gguf_files.write(model, tmp_path / "gguf/tiny.gguf", "Q8_0")
    with Server(model) as plain:
        expected = answer(plain, {})
    with Server(model, "--draft-model", draft, "--speculate", 3) as server:
        assert answer(server, {}) == expected
        assert server.metric(ACCEPTED) > server.metric(GUESSED) / 2


def check(model, *flags):
    return json.loads(run("check", *model_flags(model, "--json", *flags)).stdout)


def test_check_plans_the_draft_and_names_the_proposer(llama, tmp_path):
    alone, beside = check(llama), check(llama, "--draft-model", llama)
    assert (alone["settings"]["proposer"], beside["settings"]["proposer"]) == (None, "draft_model")
    assert beside["plan"]["ranks"][0]["weight_bytes"] == 2 * alone["plan"]["ranks"][0]["weight_bytes"]

    model = tiny_drafts.with_mtp("qwen3_5", tmp_path)
    assert check(model, "--speculate", "auto")["settings"]["proposer"] == "mtp"
    tiny_models.edit_tensors(model / "model.safetensors", lambda tensors: tensors.pop("mtp.fc.weight"))
    assert check(model, "--speculate", "auto")["settings"]["proposer"] == "ngrams"


def test_a_draft_that_cannot_serve_is_refused_by_name(llama, own_llama, tmp_path):
    def refusal(draft, *flags):
        (problem,) = check(llama, "--draft-model", draft, *flags)["problems"]
        assert problem["subject"] == "--draft-model"
        return problem["message"]

    assert "missing" in refusal(tmp_path / "missing")
    assert "quantized already" in refusal("self", "--quantize", "int4")
    assert "made for another model" in refusal(tiny_drafts.assistant(tmp_path / "assistant"))
    tokenizer = json.loads((own_llama / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {text: 255 - token for text, token in tokenizer["model"]["vocab"].items()}
    (own_llama / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "its tokenizer differs" in refusal(own_llama)
    ended = run("check", *model_flags(llama, "--draft-model", llama, "--speculate", 0))
    assert "leaves `--draft-model` nothing to do" in ended.last_line
