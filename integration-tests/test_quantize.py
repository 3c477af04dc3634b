"""`shardline quantize` as a command, and its output in another tool's hands."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import torch

import families
import tiny_models
from harness import BINARY, DEVICE, Server, descendants_of, environment, process_table, run, wait_until
from outside_tools import SCRIPTS, peer_python, succeed
from shardline.quantize.folder import WORK_FOLDER
from tiny_models import Reference, echoed_logprobs, edit_json

TEXT = Path(__file__).parents[1] / "LICENSE"
CALIBRATED = ["--calibration", TEXT, "--samples", 4, "--seq-len", 64, "--device", DEVICE]
PROMPT = list(range(40, 80))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def test_tgis_command_with_nothing_added_writes_a_whole_checkpoint(tmp_path):
    model, out = (
        families.make("falcon-new", tmp_path / "falcon", max_position_embeddings=48),
        tmp_path / "out",
    )
    families.rewrite_as_version_4(model)
    edit_json(model / "config.json", auto_map={"AutoModelForCausalLM": "modelling_RW.RWForCausalLM"})
    (model / "modelling_RW.py").write_text("raise SystemExit('a family of ours never needs this')\n")
    (link := tmp_path / "text-generation-server").symlink_to(BINARY)
    done = subprocess.run(
        [link, "quantize", model, out, "--trust-remote-code"],
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "the model writes its own text: 32 samples of 48 tokens" in done.stderr
    assert re.search(
        r"Block 2 of 2 is saved, 0:00:00 left: 4 linear layers, with an error of \d", done.stderr
    )
    assert "Settings: GPTQ, 4 bits" in done.stderr and "Settings: GPTQ, 4 bits" in done.stdout
    assert re.search(
        r"Perplexity on 192 tokens written by the model: [\d.]+ before, [\d.]+ after", done.stdout
    )
    assert contents(model).keys() - contents(out).keys() == {"model.safetensors"}
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    assert (settings["quant_method"], settings["bits"], settings["group_size"]) == ("gptq", 4, 128)
    with Server(out, "--num-shard", 2) as server:
        found = echoed_logprobs(server.complete(PROMPT, 0, echo=True))
    original = Reference(families.make("falcon-new", tmp_path / "new")).logprobs(PROMPT)
    assert torch.corrcoef(torch.stack([found, original]))[0, 1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=str)
def test_a_killed_run_resumes_to_the_same_bytes(tmp_path, stop):
    model = tiny_models.llama(tmp_path / "model", num_hidden_layers=40)
    flags = ["--groupsize", 16, "--percdamp", 0.05, "--act-order", *CALIBRATED]
    assert run("quantize", model, tmp_path / "whole", *flags).status == 0
    # Tests that run as a shell's background job inherit SIGINT as ignored.
    command = [
        "env",
        "--default-signal=INT",
        BINARY,
        *map(str, ["quantize", model, tmp_path / "out", *flags]),
    ]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Block 3 of 40" in line)
        # Ctrl-Z reaches only the launcher, which stops the job too.
        helpers = descendants_of(process.pid)
        process.send_signal(signal.SIGTSTP)
        wait_until(lambda: is_stopped(process.pid) and is_stopped(helpers[-1]))
        assert "another run is writing to" in run("quantize", model, tmp_path / "out", *flags).last_line
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
        assert stop == signal.SIGKILL or process.stderr.read().endswith(
            "Error: QuantizeFailed: it was interrupted\n"
        )
    wait_until(lambda: not process_table().keys() & helpers)
    assert stop == signal.SIGKILL or not (tmp_path / "out" / WORK_FOLDER / "scratch").exists()
    assert "Resuming after block" in run("quantize", model, tmp_path / "out", *flags).stderr
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--bits 5", "`--bits` is 5, but must be 2, 3, 4 or 8"),
        ("--method awq --bits 3", "AWQ's layout has only 4"),
        ("--groupsize 100", "must be -1 or a multiple of 8"),
        ("--method rtn --act-order", "`--act-order` has no meaning for `--method rtn`"),
        ("--upload-to-model-id me/mine", "`--upload-to-model-id` is not supported"),
        ("--max-cpu-memory 1536", "sizes have a unit"),
    ],
)
def test_flags_that_cannot_work_are_refused(llama, tmp_path, flags, cause):
    ended = run("quantize", llama, tmp_path / "out", *flags.split())
    assert ended.status == 1 and ended.last_line.startswith("Error: ArgumentValidation: ")
    assert cause in ended.last_line


def test_a_budget_below_the_floor_is_refused_with_the_floor(llama, tmp_path):
    ended = run(
        "quantize", llama, tmp_path / "out", "--max-cpu-memory", "100MiB", "--json-output", *CALIBRATED
    )
    error = json.loads(ended.last_line)["error"]
    assert (ended.status, error["name"]) == (1, "QuantizeFailed")
    assert re.search(r"does not fit in memory: it needs \d+ MB.*the budget is 105 MB", error["cause"])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_piped_calibration_text_and_json_logs(llama, tmp_path):
    flags = [*CALIBRATED, "--calibration", "/dev/stdin", "--json-output"]
    command = [BINARY, *map(str, ["quantize", llama, tmp_path / "out", *flags])]
    done = subprocess.run(command, env=environment(), input=TEXT.read_text(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert any("is saved" in json.loads(line)["message"] for line in done.stderr.splitlines())
    assert "held out from the file" in done.stdout


@pytest.mark.slow
def test_a_job_that_is_killed_is_named_in_the_last_line(tmp_path):
    model = tiny_models.llama(tmp_path / "model", num_hidden_layers=40)
    command = [BINARY, *map(str, ["quantize", model, tmp_path / "out", *CALIBRATED])]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "is saved" in line)
        helpers = descendants_of(process.pid)
        os.kill(helpers[-1], signal.SIGKILL)
        last_line = process.stderr.read().splitlines()[-1]
    assert process.returncode == 1
    assert last_line.startswith("Error: QuantizeFailed: the quantizer was killed by SIGKILL")
    assert not process_table().keys() & helpers


@pytest.mark.slow
def test_gptqmodel_computes_what_we_compute(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
    model = tiny_models.llama(tmp_path / "model", torch.float16, **sizes)
    tiny_models.edit_tensors(
        model / "model.safetensors", lambda all: [each.mul_(0.4) for each in all.values() if each.dim() == 2]
    )
    variants = {
        "usual": [],
        "act-order": ["--act-order", "--asymmetric", "--group-size", 32],
        "two": ["--bits", 2, "--asymmetric", "--group-size", 16],
        "three": ["--bits", 3, "--group-size", 32],
        "eight": ["--bits", 8, "--group-size", -1],
        "awq": ["--method", "awq", "--group-size", 64],
    }
    for name, flags in variants.items():
        assert run("quantize", model, tmp_path / name, *flags, *CALIBRATED).status == 0
    folders = [tmp_path / name for name in variants]
    output = succeed(peer_python(), SCRIPTS / "gptqmodel_logits.py", PROMPT, *folders, cwd=tmp_path)
    for folder, rows in json.loads(
        next(line for line in output.splitlines() if line.startswith('{"'))
    ).items():
        theirs = torch.tensor(rows)[range(len(PROMPT) - 1), PROMPT[1:]]
        with Server(folder, "--dtype", "float32") as server:
            ours = echoed_logprobs(server.complete(PROMPT, 0, echo=True))
        print(f"{folder}: the largest difference is {(ours - theirs).abs().max():.1e}")
        # GPTQModel computes in float16.
        torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)
