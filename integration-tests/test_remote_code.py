"""A repository's own code runs under `--trust-remote-code`, wherever it is needed, and never otherwise."""

import os
import signal

import pytest

import families
from harness import Server, model_flags, run
from tiny_models import Reference, assert_matches, edit_json

CODE = """
import os
import transformers

open(os.environ["WITNESS"], "w").close()


class OwnConfig(transformers.Olmo2Config):
    model_type = "own"


class OwnModel(transformers.Olmo2ForCausalLM):
    config_class = OwnConfig


class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    def __init__(self, **options):
        options["tokenizer_file"] = os.path.join(options["name_or_path"], "letters.json")
        super().__init__(**options)
"""
CLASSES = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}


def with_own_code(model):
    (model / "own.py").write_text(CODE)
    (model / "tokenizer.json").rename(model / "letters.json")
    edit_json(model / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.OwnTokenizer"]})
    edit_json(model / "config.json", model_type="own", auto_map=CLASSES)
    return model


@pytest.fixture
def env(tmp_path):
    return {"WITNESS": tmp_path / "ran", "HF_MODULES_CACHE": tmp_path / "modules"}


def test_without_the_flag_no_code_runs_and_both_needs_are_named(tmp_path, env):
    ended = run(*model_flags(with_own_code(families.make("olmo2", tmp_path / "model"))), env=env)
    assert ended.last_line.count("`--trust-remote-code` is not set") == 2
    assert not env["WITNESS"].exists()


@pytest.mark.slow
def test_the_flag_reaches_the_tokenizer_the_check_every_shard_and_a_restart(tmp_path, env):
    model = families.make("olmo2", tmp_path / "model")
    reference = Reference(model)
    with Server(with_own_code(model), "--trust-remote-code", "--num-shard", 2, env=env) as server:
        os.kill(server.shard_pid(1), signal.SIGKILL)
        server.wait_for_restarts(1)
        assert_matches(server, reference, list(range(30)), 8)
        assert len(server.ok("/tokenize", {"inputs": "Hello"})) == 6
    assert env["WITNESS"].exists()


def test_a_family_of_ours_does_not_run_it_without_the_flag(own_llama, env):
    (own_llama / "own.py").write_text(CODE)
    edit_json(own_llama / "config.json", auto_map=CLASSES)
    assert run("check", *model_flags(own_llama), env=env).status == 0
    assert not env["WITNESS"].exists()
