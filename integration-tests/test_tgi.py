"""What a TGI deployment depends on, beyond `/generate`: routes, headers, metrics, flags and program names."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tiny_models
from collector import collecting
from harness import BINARY, Server, Stream, model_flags, run
from tiny_models import Reference, edit_json, tokenizer_of

BODY = {"inputs": "Héllo", "parameters": {"max_new_tokens": 8}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
COMPLETION = {"prompt": "Héllo", "max_tokens": 8, "temperature": 0}
TIMES = ["x-total-time", "x-validation-time", "x-queue-time", "x-inference-time", "x-time-per-token"]
METRICS = """
    request_count request_success request_failure request_duration request_validation_duration
    request_queue_duration request_inference_duration request_mean_time_per_token_duration
    request_input_length request_max_new_tokens request_generated_tokens request_skipped_tokens queue_size
    batch_current_size batch_current_max_tokens batch_next_size batch_inference_count batch_inference_success
    batch_inference_duration batch_forward_duration batch_decode_duration batch_filter_duration batch_concat
    batch_concat_duration batch_max_total_tokens batch_total_tokens
"""
LAUNCHER_LINE = """
    --validation-workers 3 --sharded false --speculate 0 --dtype float32 --trust-remote-code
    --max-concurrent-requests 64 --max-best-of 3 --max-stop-sequences 6 --max-top-n-tokens 7
    --max-input-length 100 --max-total-tokens 200 --waiting-served-ratio 0.3 --max-batch-prefill-tokens 150
    --max-batch-total-tokens 4000 --max-waiting-tokens 20 --max-batch-size 8 --cuda-graphs 1,2,4
    --hostname 127.0.0.1 -p 0 --prometheus-port 9000 --master-addr localhost --master-port 29500
    --disable-custom-kernels --cuda-memory-fraction 1.0 --watermark-gamma 0.5 --watermark-delta 2
    --ngrok-edge none --disable-grammar-support -e --max-client-batch-size 2 --usage-stats off
    --payload-limit 50000 --enable-prefill-logprobs -g 10 --otlp-service-name front
"""


@pytest.fixture
def link(tmp_path):
    def make(name: str) -> Path:
        (tmp_path / name).symlink_to(BINARY)
        return tmp_path / name

    return make


def test_the_root_route_gives_a_list_and_echoes_the_prompt(tiny_server):
    answer = tiny_server.ok("/generate", BODY)["generated_text"]
    assert tiny_server.ok("/", BODY) == [{"generated_text": "Héllo" + answer}]
    bare = BODY | {"parameters": BODY["parameters"] | {"return_full_text": False}, "stream": True}
    assert Stream(tiny_server.send("/", bare)).all()[-1]["generated_text"] == answer
    assert [(reply.status, reply.text) for reply in map(tiny_server.request, ("/", "/ping"))] == [
        (200, "")
    ] * 2


def test_invocations_takes_the_body_of_any_route(tiny_server):
    assert tiny_server.ok("/invocations", BODY) == tiny_server.ok("/", BODY)
    for route, body in (("/v1/chat/completions", CHAT), ("/v1/completions", COMPLETION)):
        assert tiny_server.ok("/invocations", body)["choices"] == tiny_server.ok(route, body)["choices"]


def test_tokenize_gives_byte_offsets_and_has_no_limit(tiny_server, llama):
    tokens = tiny_server.ok("/tokenize", {"inputs": "aé!"})
    assert [token["id"] for token in tokens] == tokenizer_of(llama).encode("aé!")
    places = [(token["text"], token["start"], token["stop"]) for token in tokens]
    assert places == [("", 0, 0), ("a", 0, 1), ("é", 1, 3), ("é", 1, 3), ("!", 3, 4)]
    assert len(tiny_server.ok("/tokenize", {"inputs": "a" * 5000})) == 5001


def test_best_of_gives_the_likeliest_candidate_and_each_can_be_repeated(tiny_server):
    parameters = {"do_sample": True, "max_new_tokens": 10, "details": True}
    for _ in range(5):
        reply = tiny_server.ok("/generate", BODY | {"parameters": parameters | {"best_of": 2}})
        best, (other,) = reply["details"], reply["details"].pop("best_of_sequences")
        means = [
            sum(token["logprob"] for token in each["tokens"]) / len(each["tokens"]) for each in (best, other)
        ]
        assert means[0] >= means[1] - 1e-5
        assert best["seed"] != other["seed"]
        assert (
            tiny_server.ok("/generate", BODY | {"parameters": parameters | {"seed": best["seed"]}}) == reply
        )
    for route, extra in (("/generate_stream", {}), ("/generate", {"seed": 1})):
        refused = tiny_server.request(route, BODY | {"parameters": parameters | {"best_of": 2} | extra})
        assert (refused.status, "`best_of` above 1 cannot" in refused.json["error"]) == (422, True)


@pytest.mark.parametrize(
    ("route", "body"), [("/", BODY), ("/generate", BODY), ("/v1/completions", COMPLETION)]
)
def test_headers_say_what_a_request_cost(tiny_server, route, body):
    headers = tiny_server.request(route, body).headers
    counts = [
        headers[f"x-{name}"]
        for name in ("compute-type", "compute-characters", "prompt-tokens", "generated-tokens")
    ]
    assert counts == ["1-cpu", "5", "7", "8"]
    total, *phases, per_token = (int(headers[name]) for name in TIMES)
    assert per_token <= sum(phases) <= total + 1
    assert float(headers["x-compute-time"]) == pytest.approx(total / 1000, abs=0.0011)


def test_a_stream_has_its_headers(tiny_server):
    headers = tiny_server.request("/generate_stream", BODY).headers
    names = ("content-type", "cache-control", "x-accel-buffering", "x-compute-type", "x-compute-characters")
    assert [headers[name] for name in names] == ["text/event-stream", "no-cache", "no", "1-cpu", "5"]


@pytest.mark.parametrize(
    ("field", "value", "kind"),
    [("suffix", ".", "suffix not supported"), ("prompt", ["a"] * 2049, "batch size exceeded")],
)
def test_the_completions_routes_own_error_types(tiny_server, field, value, kind):
    reply = tiny_server.request("/v1/completions", COMPLETION | {field: value})
    assert (reply.status, reply.json["error_type"], reply.json["error"]["param"]) == (422, kind, field)


def test_every_metric_appears(tiny_server):
    names = [
        f"shardline_{name}"
        for name in ("first_token_duration_count", "between_tokens_duration_count", "generated_tokens_total")
    ]
    before = list(map(tiny_server.metric, names))
    with tiny_server.held():
        streams = [tiny_server.stream("Hello", 10) for _ in range(3)]
    assert [len(stream.all()) for stream in streams] == [10] * 3
    assert [tiny_server.metric(name) - earlier for name, earlier in zip(names, before, strict=True)] == [
        3,
        27,
        30,
    ]
    tiny_server.request("/generate", {})
    found = set(re.findall(r"^# TYPE tgi_(\w+)", tiny_server.request("/metrics").text, re.MULTILINE))
    assert found == set(METRICS.split())


@pytest.fixture
def collector():
    with collecting() as opened:
        yield opened


def test_a_whole_launcher_command_line_under_its_own_name(llama, link, collector):
    (collector, endpoint), trace, caller = collector, "ab" * 16, "cd" * 8
    variables = {"COMPUTE_TYPE": "cpu+small", "ATTENTION": "paged", "OTLP_ENDPOINT": endpoint}
    with Server(
        llama, *LAUNCHER_LINE.split(), env=variables, binary=link("text-generation-launcher")
    ) as server:
        limits = {
            "max_concurrent_requests": 64,
            "max_best_of": 3,
            "max_stop_sequences": 6,
            "validation_workers": 3,
        }
        assert server.ok("/info").items() >= limits.items()
        headers = {"Content-Type": "application/json", "traceparent": f"00-{trace}-{caller}-01"}
        assert server.request("/generate", BODY, headers).headers["x-compute-type"] == "cpu+small"
        for fields in (
            {"response_format": {"type": "json_object"}},
            {"tools": [{"function": {"name": "f"}}]},
        ):
            refused = server.request("/v1/chat/completions", CHAT | fields)
            assert (refused.status, "--disable-grammar-support" in refused.text) == (422, True)
    log = server.wait_for_exit().stderr
    assert len(re.findall("is ignored", log)) == 10
    assert "The variable `ATTENTION` is ignored" in log
    assert re.search(r"Shardline \S+ for \w+, on Linux \d", log)

    (request,) = collector.under(caller)
    (generation,) = collector.under(request.id)
    assert (request.name, request.trace, request.service) == ("/generate", trace, "front")
    assert (generation.name, generation.attributes["gen_ai.usage.output_tokens"]) == ("generation", 8)


def test_the_servers_command_line_runs_shards_for_the_example_to_drive(llama, link, tmp_path):
    def drive(prompt: list[int]) -> list[int]:
        example = Path(__file__).parents[1] / "examples/drive_shards.py"
        printed = subprocess.check_output(
            [sys.executable, example, tmp_path / "s", "2", *map(str, prompt)], timeout=180
        )
        return list(map(int, printed.split()))

    binary, reference = link("text-generation-server"), Reference(llama)
    line = [
        "serve",
        llama,
        "--sharded",
        "--uds-path",
        tmp_path / "s",
        "--logger-level",
        "INFO",
        "--no-json-output",
    ]
    with Server(
        None, *line, env={"RANK": 0, "WORLD_SIZE": 2, "SHARDLINE_DEVICE": "cpu"}, binary=binary
    ) as server:
        for prompt in ([256, 40, 70], [5] * 20):
            assert drive(prompt) == reference.greedy(prompt, 20)
        assert "--shards-only" in server.request("/generate", BODY).json["error"]
        os.kill(server.shard_pid(1), signal.SIGKILL)
        server.wait_for_restarts(1)
        assert drive([9, 8]) == reference.greedy([9, 8], 20)

    fetched = run("download-weights", llama, "--extension", ".safetensors", "--merge-lora", binary=binary)
    assert (fetched.status, "`--merge-lora` is ignored" in fetched.stderr) == (0, True)
    assert "`--speculate` is the sched" in run("serve", llama, "--speculate", 2, binary=binary).last_line


@pytest.mark.parametrize("kind", [pytest.param("linear", marks=pytest.mark.slow), "dynamic"])
def test_rope_flags_scale_as_the_config_would(tmp_path, kind):
    model = tiny_models.llama(tmp_path, max_position_embeddings=32, rope_theta=500.0)
    prompt = [(7 * index) % 250 for index in range(95)]
    flags = ["--rope-factor", 3] + (["--rope-scaling", kind] if kind != "linear" else [])
    with Server(model, *flags) as server:
        assert server.ok("/info")["max_total_tokens"] == 96
        edit_json(
            model / "config.json", rope_parameters={"rope_type": kind, "factor": 3.0, "rope_theta": 500.0}
        )
        # transformers scales `dynamic` for the length at hand, which only here is the longest.
        logprobs = tiny_models.echoed_logprobs(choice := server.complete(prompt, 1, echo=True))
        assert (logprobs - Reference(model).logprobs(prompt + choice["token_ids"])).abs().max() < 1e-3


@pytest.mark.slow
def test_rope_flags_are_refused_for_a_model_without_rotary_positions(tmp_path):
    ended = run("check", *model_flags(tiny_models.gpt2(tmp_path), "--rope-factor", 2))
    assert ended.last_line.endswith("cannot apply to this model, which has no rotary positions")
