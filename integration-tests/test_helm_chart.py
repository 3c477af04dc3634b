"""The chart, against Helm, a real API server and the real binary."""

import base64
import json
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from harness import completion, run, wait_until
from kubernetes import Pod, api_server
from namespaces import two_hosts
from outside_tools import ROOT, conda_program

pytestmark = pytest.mark.slow

CHART = ROOT / "deploy/helm/shardline"
COMMON = {
    "image": {"repository": "example/shardline", "pullSecrets": ["pull"]},
    "model": {"id": "/model/big", "revision": "main", "existingClaim": "models"},
    "args": ["--payload-limit", 3_000_000],
    "env": [{"name": "LOG_LEVEL", "value": "debug"}],
    "replicas": 2,
    "gpusPerHost": 4,
    "resources": {"limits": {"memory": "64Gi"}},
    "secrets": {"hubToken": {"name": "hub"}, "apiKey": {"name": "keys", "key": "api"}},
    "service": {"grpcPort": 81},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "otlpEndpoint": "collector:4317",
    "podAnnotations": {"a": "b"},
    "podLabels": {"team": "c"},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
}
ALWAYS = ["PodDisruptionBudget", "Service"]
SEVERAL = [*ALWAYS, "NetworkPolicy", "Secret", "Service", "StatefulSet"]
FORMS = {
    "one": ({}, [*ALWAYS, "Deployment"]),
    "several": ({"hosts": 2}, SEVERAL),
    "one-in-full": (
        COMMON | {"autoscaling": {"enabled": True}, "cache": {"existingClaim": "cache"}},
        [*ALWAYS, "Deployment", "HorizontalPodAutoscaler", "ServiceMonitor"],
    ),
    "several-in-full": (
        COMMON | {"hosts": 3, "cache": {"sizePerHost": "500Gi", "storageClassName": "fast"}},
        [*SEVERAL, "StatefulSet", "ServiceMonitor"],
    ),
}


@pytest.fixture
def helm(tmp_path):
    def call(*arguments, values):
        (tmp_path / "values.json").write_text(json.dumps(values, default=str))
        command = [
            conda_program("helm", "kubernetes-helm"),
            *arguments,
            CHART,
            "--values",
            tmp_path / "values.json",
        ]
        # With no home, it knows of no cluster but the one that it is given.
        return subprocess.run(command, env={"HOME": str(tmp_path)}, capture_output=True, text=True)

    return call


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server


def render(helm, values):
    done = helm("template", "chat", values=values)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_passes_lint_and_a_real_api_server(helm, api, form):
    values, kinds = FORMS[form]
    linted, objects = helm("lint", "--strict", values=values), render(helm, values)
    assert linted.returncode == 0, linted.stdout
    assert sorted(each["kind"] for each in objects) == sorted(kinds)

    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    api.call("/api/v1/namespaces", {"metadata": {"name": form, "labels": restricted}})
    tokens = []
    for verb in ("install", "upgrade"):
        done = helm(verb, "chat", "--kubeconfig", api.config, "--namespace", form, values=values)
        assert (done.returncode, done.stderr) == (0, "")
        found = api.call(f"/api/v1/namespaces/{form}/secrets")["items"]
        tokens.append([each["data"] for each in found if each["type"] == "Opaque"])
    assert (tokens[0], len(tokens[0])) == (tokens[1], kinds.count("Secret"))

    # No controller runs to make the pod, and only a pod is held to the namespace's security level.
    workload = of_kind(objects, "Deployment", "StatefulSet")[0]["spec"]
    pod = workload["template"]
    for claim in workload.get("volumeClaimTemplates", ()):
        pod["spec"]["volumes"].append(claim["metadata"] | {"persistentVolumeClaim": {"claimName": "own"}})
    made = api.call(f"/api/v1/namespaces/{form}/pods", pod | {"metadata": pod["metadata"] | {"name": "pod"}})
    (container,), gpus = made["spec"]["containers"], values.get("gpusPerHost", 1)
    assert container["resources"]["requests"]["nvidia.com/gpu"] == str(gpus)
    assert f"--num-shard={gpus * values.get('hosts', 1)}" in container["args"]
    assert container["args"][-1] == ("3000000" if "args" in values else "--json-output")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"replica": 2}, "replica"),
        ({"hosts": 0}, "hosts"),
        ({"model": {"id": ""}}, "model/id"),
        ({"hosts": 2, "autoscaling": {"enabled": True}}, "`autoscaling.enabled` needs `hosts: 1`"),
        ({"cache": {"sizePerHost": "9Gi"}}, "`cache.sizePerHost` needs several `hosts`"),
    ],
)
def test_bad_values_are_named(helm, values, cause):
    done = helm("template", "chat", values=values)
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr


def test_the_chart_has_the_binarys_version():
    assert (
        run("--version").stdout.split()[1] == yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    )


@pytest.mark.parametrize("count", [1, 2])
def test_the_rendered_pods_run_on_the_real_binary(helm, llama, tmp_path, count):
    values = {"model": {"id": llama}, "hosts": count, "gpusPerHost": 0, "shutdown": {"unlistSeconds": 1}}
    objects = render(helm, values | {"secrets": {"apiKey": {"name": "keys"}}, "service": {"grpcPort": 81}})
    known_secrets = {each["metadata"]["name"]: each["data"] for each in of_kind(objects, "Secret")}
    known_secrets["keys"] = {"token": base64.b64encode(b"sesame")}
    (workload,) = of_kind(objects, "Deployment", "StatefulSet")
    name, spec = workload["metadata"]["name"], workload["spec"]
    services = {each["metadata"]["name"]: each["spec"] for each in of_kind(objects, "Service")}

    with two_hosts() as hosts, ExitStack() as stack:
        names, pods = tmp_path / "hosts", []
        published = services.get(spec.get("serviceName"), {}).get("publishNotReadyAddresses")
        names.write_text(f"{hosts[0].address} {name}-0.{spec['serviceName']}\n" if published else "")
        for index, host in enumerate(hosts[:count]):
            pod = Pod(host, spec["template"], known_secrets, names, index if count > 1 else None)
            pods.append(stack.enter_context(pod))
            if index < count - 1:
                pod.wait_for_log("Waiting for host 1")
                assert pod.probes(hosts[1]) == [200, 200, 503]
        for pod, node in zip(pods, reversed(hosts), strict=False):
            wait_until(lambda pod=pod, node=node: pod.probes(node) == [200, 200, 200])

        service = services["chat-shardline"]
        (chosen,) = (pod for pod in pods if service["selector"].items() <= pod.labels.items())
        http, grpc = (chosen.port_named(port["targetPort"]) for port in service["ports"])
        assert chosen.port == http
        chosen.wait_for_log(rf"Listening for gRPC on \[::\]:{grpc}")
        for policy in of_kind(objects, "NetworkPolicy"):
            assert [rule for rule in policy["spec"]["ingress"] if "from" not in rule] == [
                {"ports": [{"port": http}, {"port": grpc}]}
            ]
        shard_pids = {pid for pod in pods for pid in pod.descendants()}
        for pod in pods:
            own = {each.port for each in pod.host.listeners() if each.pid not in shard_pids}
            declared = {port["containerPort"] for port in pod.container["ports"]}
            assert own == (declared if pod is chosen else {http})
        key = {"Content-Type": "application/json", "Authorization": "Bearer sesame"}
        replies = [chosen.request("/v1/completions", completion("Hello", 5), given) for given in (None, key)]
        assert [reply.status for reply in replies] == [401, 200]
        assert len(chosen.status()["shards"]) == count

        for pod in reversed(pods):
            pod.delete()
        for pod in pods:
            ended = pod.wait_for_exit()
            assert (ended.status, json.loads(ended.last_line)["message"]) == (0, "Stopped")
        drain = int(chosen.wait_for_log(r"for at most (\d+) s")[1])
        assert spec["template"]["spec"]["terminationGracePeriodSeconds"] > 1 + drain
