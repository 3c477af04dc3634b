"""`generation_config.json`: how it is read, and that each sampler follows it as transformers does."""

import json

import numpy as np
import pytest
import torch
import transformers
from in_process import PROMPT, engine_of

import families
from shardline.engine.bans import Bans
from shardline.probe import generation
from shardline.problems import Problems
from shardline.proto.control_pb2 import GenerationRules, ModelOptions, Settings
from shardline.proto.shard_pb2 import Admission, Ban, Blocks, Entry, Sampling, Step
from tiny_models import VOCABULARY, Reference

BACK_ENDS = ["native", "reference", "triton"]


def read(folder, values, config=None, **settings):
    if values is not None:
        (folder / generation.FILE).write_text(json.dumps(values))
    problems = Problems()
    found = generation.read_generation(Settings(**settings), folder, config or {}, problems)
    return found, {problem.subject: problem for problem in problems}


# These change how fast transformers runs, what it returns beside the tokens, or only what a refused key does.
WITHOUT_EFFECT = """
    early_stopping length_penalty diversity_penalty num_beam_groups low_memory renormalize_logits
    remove_invalid_values use_cache cache_implementation cache_config max_cache_len prefill_chunk_size
    compile_config disable_compile continuous_batching_config output_attentions output_hidden_states
    output_scores output_logits return_dict_in_generate pad_token_id bos_token_id decoder_start_token_id
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind
    target_lookbehind assistant_ensemble_weight speculation_type transformers_version _from_model_config
"""


def test_every_key_of_transformers_is_accounted_for():
    known = {*generation.REQUEST_DEFAULTS, *generation.UNSUPPORTED, *generation.LEFT_TO_REQUESTS}
    known |= {
        *GenerationRules.DESCRIPTOR.fields_by_name,
        "do_sample",
        "eos_token_id",
        *WITHOUT_EFFECT.split(),
    }
    assert transformers.GenerationConfig().to_dict().keys() <= known


def test_transformers_own_defaults_ask_for_nothing(tmp_path):
    defaults = transformers.GenerationConfig._get_default_generation_params()
    for values, config in ((None, {"text_config": defaults}), (defaults | {"top_h": 0.5}, None)):
        found, problems = read(tmp_path, values, config)
        assert (problems, found.rules) == ({}, GenerationRules())
        # Only in a file of its own is `do_sample: false` the model's wish.
        assert found.request_defaults["temperature"] == (0 if values else 1)


@pytest.mark.parametrize(
    "values",
    [
        {"num_beams": 4},
        {"guidance_scale": 1.5},
        {"forced_eos_token_id": 0},
        {"sequence_bias": [[[1], 2.0]]},
        {"penalty_alpha": 0.6},
        {"eta_cutoff": 1e-3, "do_sample": True},
        {"suppress_tokens": [1.5]},
        {"bad_words_ids": [[]]},
        {"bad_words_ids": [3]},
        {"min_new_tokens": "five"},
        {"stop_strings": [""]},
    ],
    ids=str,
)
def test_what_cannot_be_applied_is_named_and_the_flag_goes_on_without_it(tmp_path, values):
    values = values | {"eos_token_id": 7}
    assert list(read(tmp_path, None, config=values)[1]) == list(values)[:1]
    assert list(read(tmp_path, values)[1]) == list(values)[:1]
    found, problems = read(tmp_path, values, generation_config="none")
    assert (problems, found) == ({}, generation.Generation([7], {}, GenerationRules()))


def test_one_file_has_the_say_and_all_give_end_tokens(tmp_path):
    config = {"eos_token_id": 1, "suppress_tokens": [4], "text_config": {"min_length": 9}}
    assert read(tmp_path, None, config)[0].rules == GenerationRules(suppress_tokens=[4], min_length=9)
    own = {"eos_token_id": 2, "bad_words_ids": [[2], [2, 3]], "min_length": 9, "min_new_tokens": 3}
    expected = GenerationRules(bad_words_ids=[{"ids": [2, 3]}], min_new_tokens=3)
    assert read(tmp_path, own, config)[0].rules == expected
    (tmp_path / "other.json").write_text('{"eos_token_id": 3, "stop_strings": "Q:", "min_p": 0.1}')
    found, _ = read(tmp_path, own, config, generation_config=str(tmp_path / "other.json"))
    assert found == generation.Generation([3, 2, 1], {"min_p": 0.1}, GenerationRules(stop_strings=["Q:"]))
    assert list(read(tmp_path, own, generation_config=str(tmp_path / "absent.json"))[1]) == ["absent.json"]


def test_a_trusted_way_of_generating_is_refused(tmp_path):
    (tmp_path / "custom_generate").mkdir()
    (tmp_path / "custom_generate/generate.py").touch()
    assert not read(tmp_path, {})[1]
    assert list(read(tmp_path, {}, model_options=ModelOptions(trust_remote_code=True))[1]) == [
        "custom_generate"
    ]


def admit(slot, sampling, **fields):
    admission, blocks = (
        Admission(tokens=PROMPT[:5], sampling=sampling),
        [Blocks(ids=[2 * slot, 2 * slot + 1])],
    )
    return Entry(slot=slot, admission=admission, new_blocks=blocks, count=5, sample=True, **fields)


def sampled(engine, *entries):
    outcomes = engine.run(Step(entries=entries), may_admit=True).outcomes
    return [[token.id for token in outcome.tokens] for outcome in outcomes]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return families.make("qwen3", tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_bans_give_transformers_tokens_in_single_step_multi_step_and_speculative_decoding(model, kernels):
    reference, prompt = Reference(model), torch.tensor([PROMPT[:5]])

    def generate(**settings):
        return reference.model.generate(prompt, max_new_tokens=6, **settings)[0, 5:].tolist()

    free = generate()
    cases = [
        (Sampling(bans=[Ban(ids=[free[1], 9999])]), generate(suppress_tokens=[free[1], 9999])),
        (Sampling(bans=[Ban(ids=free, until=6)]), generate(begin_suppress_tokens=free)),
        (Sampling(bans=[Ban(ids=free[2:3], after=free[:2])]), generate(bad_words_ids=[free[:3]])),
        (
            Sampling(no_repeat_ngram_size=2, logit_bias={7: 50}),
            generate(no_repeat_ngram_size=2, sequence_bias=[[[7], 50.0]]),
        ),
    ]
    engine, expected = engine_of(model, kernels), [tokens for _, tokens in cases]
    assert free not in expected
    assert sampled(engine, *(admit(slot, case[0], further=5) for slot, case in enumerate(cases))) == expected
    guessing = (admit(slot, sampling, guesses=tokens[:3]) for slot, (sampling, tokens) in enumerate(cases))
    assert sampled(engine, *guessing) == [tokens[:4] for tokens in expected]
    # The second step begins before the first has been read.
    steps = [Step(entries=[Entry(slot=2, start=start, count=1, sample=True)]) for start in (5, 6)]
    finishes = [
        engine.begin(step, may_admit=True) for step in (Step(entries=[admit(2, cases[2][0])]), *steps)
    ]
    assert [finish().outcomes[0].tokens[0].id for finish in finishes] == expected[2][:3]


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_a_ban_never_leaves_a_grammar_without_a_token(model, kernels):
    sampling = Sampling(bans=[Ban(ids=[1]), Ban(ids=[2, 3])], logit_bias={1: 99, 2: 50})
    masks = [0b10, 0b110, 0b1110, 0b11110]
    entries = (admit(slot, sampling, allowed=bytes([mask])) for slot, mask in enumerate(masks))
    assert sampled(engine_of(model, kernels), *entries) == [[1], [2], [2], [4]]


def test_a_ban_on_the_whole_vocabulary_is_passed_over():
    bans = Bans(Sampling(bans=[Ban(ids=[0])], no_repeat_ngram_size=1))
    assert bans.after(np.array([1, 2], np.int32), b"", 3).tolist() == [0]


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_min_p_keeps_the_tokens_that_transformers_keeps(model, kernels):
    cases = [(0, 1.0, 0.3), (0, 0.5, 0.05), (40, 0.9, 0.4), (40, 0.7, 0.1)]
    shared = {"temperature": 0.7, "logprobs": Sampling.PROCESSED, "top_n": VOCABULARY}
    entries = [
        admit(slot, Sampling(top_k=top_k, top_p=top_p, min_p=min_p, **shared))
        for slot, (top_k, top_p, min_p) in enumerate(cases)
    ]
    outcomes = engine_of(model, kernels).run(Step(entries=entries), may_admit=True).outcomes
    for (top_k, top_p, min_p), outcome in zip(cases, outcomes, strict=True):
        options = {
            "do_sample": True,
            "temperature": 0.7,
            "output_scores": True,
            "return_dict_in_generate": True,
        }
        theirs = Reference(model).model.generate(
            torch.tensor([PROMPT[:5]]), max_new_tokens=1, top_k=top_k, top_p=top_p, min_p=min_p, **options
        )
        assert sorted(outcome.tokens[0].top_ids) == theirs.scores[0][0].isfinite().nonzero()[:, 0].tolist()
