"""A real API server with no node behind it, and a stand-in for the kubelet."""

import base64
import re
import secrets
from contextlib import contextmanager, suppress

import yaml

from harness import free_port, wait_until
from namespaces import ServerOn
from outside_tools import conda_program, succeed
from programs import call_json, serving

# Its real schema comes with the Prometheus Operator, so this one accepts any fields.
SERVICE_MONITORS = {
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"plural": "servicemonitors", "kind": "ServiceMonitor"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}


class ApiServer:
    def __init__(self, folder):
        self.port, self.token = free_port(), secrets.token_hex()
        self.url, self.certificate = f"https://127.0.0.1:{self.port}", folder / "apiserver.crt"
        self.config = folder / "kubeconfig"
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.touch(0o600)
        self.config.write_text(yaml.dump(config))

    def call(self, path, body=None):
        """With a body, it creates that. A field that the server does not know is an error."""
        url = self.url + path + "?fieldValidation=Strict" * bool(body)
        return call_json(url, body, self.token, self.certificate)

    def has(self, path):
        with suppress(OSError):
            return self.call(path)


@contextmanager
def api_server(folder):
    api, (clients, peers) = ApiServer(folder), (free_port(), free_port())
    store, peer = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}"
    (folder / "tokens").write_text(f"{api.token},test,1,system:masters\n")
    succeed("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    server = {
        "etcd-servers": store,
        "cert-dir": folder,
        "secure-port": api.port,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "198.51.100.0/24",
        "token-auth-file": folder / "tokens",
        "service-account-issuer": api.url,
        "service-account-key-file": folder / "accounts.key",
        "service-account-signing-key-file": folder / "accounts.key",
        # It waits for an account that only the controller manager would make.
        "disable-admission-plugins": "ServiceAccount",
    }
    etcd, server = ([f"--{name}={value}" for name, value in flags.items()] for flags in (etcd, server))
    with (
        serving(clients, conda_program("etcd"), *etcd),
        serving(api.port, conda_program("kube-apiserver", "kubernetes-server"), *server),
    ):
        wait_until(lambda: api.has("/api/v1/namespaces/default"))
        api.call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", SERVICE_MONITORS)
        wait_until(lambda: api.has("/apis/monitoring.coreos.com/v1/servicemonitors"))
        yield api


class Pod(ServerOn):
    """The real binary, with a pod's arguments and variables, on a host whose `/etc/hosts` is this file."""

    def __init__(self, host, template, known_secrets, hosts_file, index=None):
        (self.container,) = template["spec"]["containers"]
        self.labels = template["metadata"]["labels"] | (
            {} if index is None else {"apps.kubernetes.io/pod-index": str(index)}
        )
        variables = {each["name"]: self._value(each, known_secrets) for each in self.container["env"]}
        arguments = [
            re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], each) for each in self.container["args"]
        ]
        with_names = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts_file]
        options = {"env": variables, "prefix": with_names, "listens_on": r"\[::\]", "ready": False}
        super().__init__(host, None, *arguments, **options)

    def _value(self, variable, known_secrets):
        match variable.get("valueFrom"):
            case None:
                return variable["value"]
            case {"secretKeyRef": {"name": name, "key": key}}:
                return base64.b64decode(known_secrets[name][key]).decode()
            case {"fieldRef": {"fieldPath": path}}:
                return self.labels[re.fullmatch(r"metadata.labels\['(.*)'\]", path)[1]]

    def port_named(self, name):
        (port,) = (each["containerPort"] for each in self.container["ports"] if each["name"] == name)
        return port

    def probes(self, node):
        """The statuses that the start-up, liveness and readiness probes get from this other host."""
        probes = [self.container[f"{name}Probe"]["httpGet"] for name in ("startup", "liveness", "readiness")]
        return [node.get(self.host, self.port_named(probe["port"]), probe["path"]).status for probe in probes]

    def delete(self):
        succeed(*self.container["lifecycle"]["preStop"]["exec"]["command"])
        self.process.terminate()
