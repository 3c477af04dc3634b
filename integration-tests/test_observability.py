"""Traces, logs, the dashboard and the alerts."""

import json
import math
import os
import re
import signal
from contextlib import suppress
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.parse import urlencode

import grpc
import pytest
import yaml

from collector import collecting
from harness import Server, Stream, completion, free_port, wait_until
from outside_tools import ROOT, SCRIPTS, conda_program, succeed
from programs import call_json, debian_program, serving
from shardline.proto import inference_pb2, inference_pb2_grpc

MONITORING = ROOT / "deploy/monitoring"
CALLER, WHOLE, INTERRUPTED, UNSAMPLED = "cd" * 8, "a1" * 16, "b2" * 16, "c3" * 16


@pytest.fixture(scope="module")
def watched(llama):
    """What a server that has now ended left in its log and at its collector."""

    def headers(trace, request_id, sampled="01"):
        parent = f"00-{trace}-{CALLER}-{sampled}"
        return {"Content-Type": "application/json", "traceparent": parent, "x-request-id": request_id}

    flags = ["--num-shard", 2, "--json-output", "--grpc-port", 0, "--max-batch-prefill-tokens", 16]
    route, prompt = "/v1/completions", "a private prompt: 29 tokens."
    with collecting() as (collector, endpoint), Server(llama, *flags, "--otlp-endpoint", endpoint) as server:
        replies = [
            server.request(route, completion(prompt, 400), headers(WHOLE, "order-66")),
            server.request(route, completion(prompt, 5), headers(UNSAMPLED, "two words", sampled="00")),
            server.request(route, completion(prompt, -1)),
        ]
        with grpc.insecure_channel(server.grpc_target) as channel:
            request = inference_pb2.GenerateRequest(prompt=prompt, max_new_tokens=2)
            _, call = inference_pb2_grpc.InferenceStub(channel).Generate.with_call(request)
        os.kill(victim := server.shard_pid(1), signal.SIGSTOP)
        stream = Stream(server.send(route, completion("Hi", 3, stream=True), headers(INTERRUPTED, "lost")))
        os.kill(victim, signal.SIGKILL)
        stream.all()
    ids = [reply.headers["x-request-id"] for reply in replies] + [
        dict(call.initial_metadata())["x-request-id"]
    ]
    return SimpleNamespace(collector=collector, ids=ids, log=server.wait_for_exit().stderr)


def steps_of(collector, trace):
    (request,) = (span for span in collector.under(CALLER) if span.trace == trace)
    (generation,) = collector.under(request.id)
    return request, sorted(collector.under(generation.id), key=lambda span: span.nanoseconds.start)


def test_one_trace_runs_from_the_caller_to_each_rank(watched):
    request, steps = steps_of(watched.collector, WHOLE)
    assert (request.name, request.attributes["request_id"]) == ("/v1/completions", "order-66")
    assert [step.name for step in steps] == ["prefill"] * 2 + ["decode"] * (len(steps) - 2)
    assert steps[0].attributes["tokens"] == 16
    # A decode step gives one to four tokens. The first 16 have a span, and then one in 64.
    assert 16 + 1 <= len(steps) - 2 <= 16 + 400 // 64
    for step in steps:
        ranks = watched.collector.under(step.id)
        assert sorted(span.attributes["rank"] for span in ranks) == [0, 1]
        assert {(span.name, span.trace, span.service) for span in ranks} == {
            (f"shard.{step.name}", WHOLE, "text-generation-inference.shard")
        }
        assert all(span.nanoseconds and span.nanoseconds.stop in request.nanoseconds for span in ranks)
    assert not [span for span in watched.collector.spans if span.trace == UNSAMPLED]


def test_a_step_that_was_lost_shows_in_the_trace(watched):
    _, (lost, *later) = steps_of(watched.collector, INTERRUPTED)
    assert (lost.name, lost.error, watched.collector.under(lost.id)) == (
        "prefill",
        "lost with the shards",
        [],
    )
    assert [step.name for step in later if watched.collector.under(step.id)][:1] == ["prefill"]


def test_each_request_has_an_id_in_its_reply_and_in_the_log(watched):
    given, replaced, refused, called = watched.ids
    assert given == "order-66"
    assert all(re.fullmatch("[0-9a-f]{32}", made) for made in (replaced, refused, called))
    records = {record.get("request_id"): record for record in map(json.loads, watched.log.splitlines())}
    expected = {"trace_id": WHOLE, "route": "/v1/completions", "prompt_tokens": 29, "generated_tokens": 400}
    assert records[given].items() >= expected.items()
    assert (records[replaced]["trace_id"], records[refused]["status"]) == (UNSAMPLED, 422)
    assert records[called]["generated_tokens"] == 2
    assert "private" not in watched.log + repr(watched.collector.spans)


@pytest.mark.slow
def test_promtool_accepts_the_alerts_and_each_fires_when_it_should():
    promtool = debian_program("promtool", "prometheus")
    succeed(promtool, "check", "rules", MONITORING / "alerts.yml")
    succeed(promtool, "test", "rules", SCRIPTS / "alerts_test.yml")
    alerts = set(re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)", (SCRIPTS / "alerts_test.yml").read_text()))


@pytest.mark.slow
def test_prometheus_has_data_for_every_query_of_the_dashboard_and_the_alerts(llama, tmp_path):
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(f'count by ({label}) ({selector}) and on ({label}) {{{label}!="", __name__="up"}}')
    # An alert on a misspelt metric would never fire.
    alerts = (MONITORING / "alerts.yml").read_text()
    queries += sorted(set(re.findall(r"\b(?:tgi|shardline)_\w+", alerts)))
    variables = {"$job": "shardline", "$instance": ".+", "$__rate_interval": "1m", "$__range": "1h"}
    port = free_port()

    def has_data(query):
        query = re.sub(r"\$\w+", lambda found: variables[found[0]], query)
        found = call_json(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': query})}")["data"][
            "result"
        ]
        return found and all(math.isfinite(float(series["value"][1])) for series in found)

    def is_ready():
        with suppress(HTTPError):
            return has_data("up == 1")

    def all_have_data():
        server.complete("Hello", 5)
        server.request("/v1/completions", completion("Hello", -1))
        queries[:] = [query for query in queries if not has_data(query)]
        return not queries

    with Server(llama) as server:
        job = {"job_name": "shardline", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
        config = {"global": {"scrape_interval": "1s"}, "rule_files": [str(MONITORING / "alerts.yml")]}
        (tmp_path / "config.yml").write_text(yaml.dump(config | {"scrape_configs": [job]}))
        flags = [f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}/data"]
        with serving(port, conda_program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"):
            wait_until(is_ready)
            print(f"there are {len(queries)} queries")
            try:
                wait_until(all_have_data)
            finally:
                print(f"these have no data: {queries}")
