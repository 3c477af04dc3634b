"""`shardline generate`."""

import json
import shutil
import signal
import subprocess
import zlib
from pathlib import Path

import pytest

from harness import BINARY, completion, environment, injecting, model_flags, run, wait_until
from tiny_models import edit_json, edit_tensors

CHAT = {
    "messages": [{"role": "user", "content": "Grüße\u2028"}],
    "max_tokens": 9,
    "seed": 1,
    "n": 2,
    "stream": True,
}


def arguments(model: Path, folder: Path, *flags: object) -> list[object]:
    return [
        "generate",
        *model_flags(model, "--input", folder / "in.jsonl", "--output", folder / "out.jsonl", *flags),
    ]


def records(folder: Path) -> list[dict]:
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def write_requests(folder: Path, bodies: list[dict]) -> None:
    (folder / "in.jsonl").write_text("".join(json.dumps(body) + "\n" for body in bodies))


def test_records_keep_the_order_and_a_bad_line_stops_nothing(llama, tiny_server, tmp_path):
    slow, quick = completion("Hello", 300), completion([5, 6], 2)
    wrapped = {
        "custom_id": "seven",
        "method": "POST",
        "url": "/v1/completions",
        "body": quick | {"max_tokens": 2.0},
    }
    good = [json.dumps(body, ensure_ascii=False).encode() for body in (slow, CHAT, wrapped)]
    bad = [
        b'{"prompt": ',
        b'{"prompt": "caf\xe9"}',
        b'{"prompt": "a", "top_p": 7}',
        b" " * 3000 + good[0],
        b"[]",
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([good[0], b"", *bad, b" \t", *good[1:]]))
    ended = run(*arguments(llama, tmp_path, "--payload-limit", 2000))
    assert ended.status == 0
    assert "5 of them are errors; the first is for line 3" in ended.last_line
    assert "Generating: 8 of 8" in ended.stderr

    first, *errors, chat, last = written = records(tmp_path)
    assert [record["line"] for record in written] == [1, 3, 4, 5, 6, 7, 9, 10]
    causes = ["not valid JSON", "not UTF-8", "`top_p`", "--payload-limit", "a JSON object"]
    assert all(cause in record["error"]["message"] for cause, record in zip(causes, errors, strict=True))
    assert first["choices"] == tiny_server.ok("/v1/completions", slow)["choices"]
    assert chat["choices"] == tiny_server.ok("/v1/chat/completions", CHAT | {"stream": False})["choices"]
    assert (last["custom_id"], last["response"]["body"]["choices"]) == (
        "seven",
        tiny_server.ok("/v1/completions", quick)["choices"],
    )


@pytest.mark.parametrize(
    "how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)], ids=lambda how: how.name
)
def test_a_rerun_goes_on_where_the_first_run_stopped(llama, tiny_server, tmp_path, how):
    bodies = [completion([at, 200 if at == 12 else 1], 5 + at % 7) for at in range(20)]
    text, output = "".join(json.dumps(body) + "\n" for body in bodies), tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text(text)
    command = [BINARY, *map(str, arguments(llama, tmp_path, "--max-concurrent-requests", 3))]
    with subprocess.Popen(
        command, env=environment(injecting(hang_on_token=200)), stderr=subprocess.PIPE, text=True
    ) as first:
        try:
            wait_until(lambda: output.exists() and output.read_text().count("\n") >= 5)
            assert "is being written by another run" in run(*arguments(llama, tmp_path)).last_line
        finally:
            first.send_signal(how)
        log = first.communicate()[1]
    assert how == signal.SIGKILL or log.endswith(
        "Error: Interrupted: SIGINT came before the last record was written\n"
    )
    saved = output.read_text()
    output.write_text(saved + saved[:30])
    # The same lines, saved again on Windows.
    (tmp_path / "in.jsonl").write_text(
        text, encoding="utf-16" if how == signal.SIGINT else "utf-8-sig", newline="\r\n"
    )

    assert run(*arguments(llama, tmp_path)).status == 0
    assert output.read_text().startswith(saved)
    assert [record["choices"] for record in records(tmp_path)] == [
        tiny_server.ok("/v1/completions", body)["choices"] for body in bodies
    ]
    complete = output.read_text()
    again = run(*arguments(llama, tmp_path))
    assert (again.status, "Loading" in again.stderr, output.read_text()) == (0, False, complete)
    (tmp_path / "in.jsonl").write_text(text.replace("[3, 1]", "[3, 2]"))
    assert "is for another input, from its record 4 on" in run(*arguments(llama, tmp_path)).last_line
    assert output.read_text() == complete


@pytest.mark.slow
def test_a_slow_line_holds_no_later_one_up(llama, tmp_path):
    bodies = [completion("Slow", 1500), *[completion("Quick", 2)] * 12]
    write_requests(tmp_path, bodies)
    log = run(*arguments(llama, tmp_path, "--max-concurrent-requests", 2), env={"LOG_LEVEL": "debug"}).stderr
    assert (
        log.count("Generated 2 tokens")
        == log[: log.index("Generated 1500 tokens")].count("Generated 2 tokens")
        == 12
    )
    assert [record["usage"]["completion_tokens"] for record in records(tmp_path)] == [1500, *[2] * 12]


def test_wrong_files_are_refused_before_the_model_loads_and_left_alone(llama, tmp_path):
    assert "in.jsonl` cannot be read: No such file" in run(*arguments(llama, tmp_path)).last_line
    (tmp_path / "in.jsonl").write_text(request := '{"prompt": "Hi"}')
    (tmp_path / "out.jsonl").write_text("My notes")
    for output, cause in (
        ("out.jsonl", "is no record of"),
        ("in.jsonl", "is the input file"),
        ("no/out", "cannot be written"),
    ):
        ended = run(*arguments(llama, tmp_path, "--output", tmp_path / output))
        assert (ended.status, cause in ended.last_line, "Finished checking" in ended.stderr) == (
            1,
            True,
            False,
        )
    assert [(tmp_path / name).read_text() for name in ("in.jsonl", "out.jsonl")] == [request, "My notes"]
    (tmp_path / "in.jsonl").write_text(f"[{request}")
    ended = run(*arguments(llama, tmp_path))
    assert (ended.status, "begins as a JSON array" in ended.last_line) == (1, True)


# As version 1 has them, but for the checksums, which are of the model's path.
VERSION_1 = (
    '{"line":1,"custom_id":"a","id":"cmpl-5d0f6c1b9a3e47f28c41d7be02a9f613","object":"text_completion",'
    '"created":1760000000,"model":"m","system_fingerprint":"0.1.0","choices":[{"index":0,"text":"old",'
    '"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":3,"completion_tokens":2,'
    '"total_tokens":5},"checksum":"%08x"}\n'
    '{"line":2,"error":{"message":"Input validation error: `top_p` must be above 0 and at most 1",'
    '"type":"validation","param":"top_p","code":422,"http_status_code":422},"error_type":"validation",'
    '"checksum":"%08x"}\n'
)


@pytest.fixture(scope="module")
def begun(llama, tmp_path_factory):
    """A batch that version 1 began and this one went on with, and that still lacks its last record."""
    folder = tmp_path_factory.mktemp("begun")
    bodies = [
        {"custom_id": "a", "body": completion("Hi", 2)},
        completion("Hi", 2, top_p=7),
        completion("Hi", 4),
    ]
    write_requests(folder, bodies)
    saved = VERSION_1 % tuple(zlib.crc32(f"{llama}{json.dumps(body)}".encode()) for body in bodies[:2])
    (folder / "out.jsonl").write_text(saved + '{"line":3,"id":"cmpl-5d')
    ended = run(*arguments(llama, folder))
    write_requests(folder, [*bodies, completion("Hi", 4)])
    return folder, saved, ended


def test_a_file_of_version_1_is_resumed(begun, tiny_server):
    folder, saved, ended = begun
    assert "holds 3 records, and 1 of them are errors; the first is for line 2" in ended.last_line
    assert (folder / "out.jsonl").read_text().startswith(saved)
    last = records(folder)[-1]
    assert (last["line"], last["version"], last["choices"]) == (3, 2, [tiny_server.complete("Hi", 4)])


def test_flags_that_change_answers_are_refused(begun, llama, tmp_path):
    shutil.copytree(begun[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "other.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    (tmp_path / "other.json").write_text('{"suppress_tokens": [5]}')
    flags = {
        "--dtype": "bfloat16",
        "--rope-factor": 2,
        "--max-total-tokens": 99,
        "--reasoning-parser": "none",
    }
    files = ["--chat-template", tmp_path / "other.jinja", "--generation-config", tmp_path / "other.json"]
    ended = run(*arguments(llama, tmp_path, *files, *(f"{flag}={value}" for flag, value in flags.items())))
    assert ended.status == 1 and "weights" not in ended.last_line
    assert all(part in ended.last_line for part in [*flags, "chat template", "generation config"])
    assert records(tmp_path) == records(begun[0])


@pytest.mark.slow
def test_a_moved_model_goes_on_and_a_changed_one_does_not(llama, own_llama, tmp_path):
    write_requests(tmp_path, [completion("Hello", 8)] * 3)
    assert run(*arguments(llama, tmp_path)).status == 0
    output = tmp_path / "out.jsonl"
    output.write_text(output.read_text().splitlines(keepends=True)[0])
    edit_json(own_llama / "config.json", _name_or_path="elsewhere")
    harmless = ["--num-shard", 2, "--max-concurrent-requests", 1, "--speculate", 2, "--payload-limit", 999]
    assert run(*arguments(own_llama, tmp_path, *harmless)).status == 0
    assert [record["choices"][0]["token_ids"] for record in records(tmp_path)[1:]] == [
        records(tmp_path)[0]["choices"][0]["token_ids"]
    ] * 2

    # One value, in a row that no sample would read.
    edit_tensors(own_llama / "model.safetensors", lambda tensors: tensors["lm_head.weight"][7, 7].add_(1))
    edit_json(own_llama / "config.json", rms_norm_eps=0.1)
    complete, ended = output.read_text(), run(*arguments(own_llama, tmp_path))
    assert "was begun with other weights, and another model config" in ended.last_line
    assert (ended.status, output.read_text()) == (1, complete)


@pytest.mark.slow
def test_an_input_that_shrinks_during_the_run_is_no_success(llama, tmp_path):
    write_requests(tmp_path, [completion("Hello", 2)] * 9)
    (hold := tmp_path / "hold").touch()
    command, env = [BINARY, *map(str, arguments(llama, tmp_path))], injecting(load_waits_while=hold)
    with subprocess.Popen(command, env=environment(env), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Finished checking" in line for line in process.stderr)
            write_requests(tmp_path, [completion("Hello", 2)] * 3)
        finally:
            hold.unlink()
        log = process.stderr.read()
    assert process.returncode == 1 and log.endswith("in.jsonl` changed during the run\n")


@pytest.mark.slow
def test_a_full_output_device_and_a_batch_of_only_errors_are_no_success(llama, tmp_path):
    write_requests(tmp_path, [{"prompt": "a" * 5_000_000}, {"prompt": ""}])
    full = run(*arguments(llama, tmp_path, "--output", "/dev/full"))
    assert (full.status, "No space left" in full.last_line) == (1, True)
    failed = run(*arguments(llama, tmp_path))
    assert (failed.status, "2 of them are errors" in failed.last_line) == (1, True)
