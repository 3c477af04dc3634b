"""The model's files change under a running server, and no answer mixes two sets of weights."""

import json
import os
import shutil
import signal

import pytest

import families
import metaseq
from harness import Server, injecting
from test_hosts import hosts  # noqa: F401
from tiny_models import edit_json, edit_tensors

WEIGHTS = "model.safetensors"


def negate_everything(tensors):
    for tensor in tensors.values():
        tensor.neg_()


@pytest.fixture
def twins(llama, tmp_path):
    """Two models whose weight files differ, and have the same size and mtime, as in a Nix store."""
    folders = [shutil.copytree(llama, tmp_path / name) for name in ("old", "new")]
    for folder, change in zip(folders, (lambda tensors: None, negate_everything), strict=True):
        edit_tensors(folder / WEIGHTS, change)
        os.utime(folder / WEIGHTS, (1, 1))
    assert len({(folder / WEIGHTS).stat().st_size for folder in folders}) == 1
    return folders


def overwrite(path, content):
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, (1, 1))


def answer_through_a_restart(server, rank=0):
    victim = server.shard_pid(rank)
    os.kill(victim, signal.SIGSTOP)
    stream = server.stream("Hello", 20)
    os.kill(victim, signal.SIGKILL)
    return stream.choices()


def test_a_restart_loads_the_files_that_the_server_began_with_or_says_that_it_cannot(twins, tmp_path):
    (old, new), link, alias = twins, tmp_path / "current", tmp_path / "alias"
    link.symlink_to(old)
    with Server(link) as server:
        expected = server.stream("Hello", 20).choices()
        (old / WEIGHTS).touch()
        (old / WEIGHTS).chmod(0o600)
        alias.hardlink_to(old / WEIGHTS)
        assert answer_through_a_restart(server) == expected

        (new / "quantize_config.json").write_text('{"quant_method": "gptq", "bits": 4}')
        edit_json(new / "config.json", rms_norm_eps=0.5)
        link.unlink()
        link.symlink_to(new)
        shutil.rmtree(old)
        assert answer_through_a_restart(server) == expected
        server.wait_for_log(f"`{link}/{WEIGHTS}` has been replaced or removed")

        overwrite(alias, (new / WEIGHTS).read_bytes())
        cause = f"`{link}/{WEIGHTS}` has changed since the server started"
        assert cause in answer_through_a_restart(server)[-1]["error"]["message"]
        assert server.wait_for_exit().last_line == f"Error: ShardFailed: {cause}"


@pytest.mark.slow
def test_weights_that_were_other_only_while_they_were_loaded_are_loaded_again(twins, tiny_server, tmp_path):
    (old, new), loading, warming_up = twins, tmp_path / "loading", tmp_path / "warming-up"
    original, faults = (
        (old / WEIGHTS).read_bytes(),
        {"load_waits_while": loading, "warm_up_waits_while": warming_up},
    )
    loading.touch()
    warming_up.touch()
    with Server(old, env=injecting(**faults), ready=False) as server:
        server.wait_for_phase("loading")
        overwrite(old / WEIGHTS, (new / WEIGHTS).read_bytes())
        loading.unlink()
        server.wait_for_phase("warming_up")
        overwrite(old / WEIGHTS, original)
        warming_up.unlink()
        server.wait_for_log("Ready at")
        assert "was written to or touched while it was being loaded" in server.log
        assert server.complete("Hello", 20) == tiny_server.complete("Hello", 20)


@pytest.mark.slow
def test_a_worker_keeps_its_weights_too(hosts, twins, tmp_path):  # noqa: F811
    (old, new), alias = twins, tmp_path / "alias"
    leader, _ = hosts.start(0), hosts.start(1, model=old)
    leader.wait_for_log("Ready at")
    expected = leader.stream("Hello", 20).choices()
    alias.hardlink_to(old / WEIGHTS)
    (new / WEIGHTS).replace(old / WEIGHTS)
    assert answer_through_a_restart(leader, 1) == expected
    overwrite(alias, (old / WEIGHTS).read_bytes())
    assert "error" in answer_through_a_restart(leader, 1)[-1]
    assert leader.wait_for_exit().last_line.endswith(
        f"cannot start its shards: `{old}/{WEIGHTS}` has changed since the server started"
    )


@pytest.mark.slow
def test_listed_parts_outlast_the_working_directory_that_they_were_found_in(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    parts = metaseq.split(metaseq.opt(tmp_path / "whole"), home / "parts", 2)
    names = sorted(f"parts/{path.name}" for path in parts.glob("*.pt"))
    (tmp_path / "list.json").write_text(json.dumps({"checkpoints": names}))
    with Server(tmp_path / "list.json", cwd=home) as server:
        expected = server.stream("Hello", 20).choices()
        shutil.rmtree(home)
        assert answer_through_a_restart(server) == expected


@pytest.mark.slow
def test_a_config_that_transformers_reads_by_its_path_must_stay_the_same(tmp_path):
    model = families.make("starcoder2", tmp_path / "model")
    with Server(model) as server:
        expected = server.stream("Hello", 20).choices()
        shutil.copyfile(model / "config.json", tmp_path / "copy.json").replace(model / "config.json")
        assert answer_through_a_restart(server) == expected
        edit_json(model / "config.json", norm_epsilon=0.5)
        assert "error" in answer_through_a_restart(server)[-1]
        assert server.wait_for_exit().last_line.endswith("config.json` has changed since the server started")
