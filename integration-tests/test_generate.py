"""`shardline generate`."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from harness import BINARY, completion, environment, injecting, model_flags, run, wait_until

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
    assert (last["custom_id"], last["choices"]) == (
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
    assert (
        "is for another input or `--model-id`, from its record 4 on"
        in run(*arguments(llama, tmp_path)).last_line
    )
    assert output.read_text() == complete


@pytest.mark.slow
def test_a_slow_line_holds_no_later_one_up(llama, tmp_path):
    bodies = [completion("Slow", 1500), *[completion("Quick", 2)] * 12]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(body) + "\n" for body in bodies))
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
