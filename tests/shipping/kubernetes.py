"""Rendering the chart, a real API server to install it into, and what a kubelet would make of a pod."""

import json
import secrets
import ssl
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx
import yaml

from tests.support.daemon import Daemon, Pipeline
from tests.support.ports import free_port
from tests.support.process import Process
from tests.support.secured import Authority
from tests.support.tools import ROOT, answers, kubernetes_program, run

CHART = ROOT / "helm" / "walferry"
Manifest = dict[str, Any]


def sample(name: str) -> dict[str, Any]:
    return yaml.safe_load((CHART / "ci" / f"{name}-values.yaml").read_text())


def render(values: Mapping[str, Any], kind: str, release: str = "shop") -> list[Manifest]:
    command = [kubernetes_program("helm"), "template", release, CHART, "--values=-"]
    manifests = yaml.safe_load_all(run(*command, stdin=json.dumps(values), KUBECONFIG="/dev/null"))
    return [manifest for manifest in manifests if manifest and manifest["kind"] == kind]


def pod_of(deployment: Manifest) -> Manifest:
    return deployment["spec"]["template"]["spec"]


def container_environment(
    deployment: Manifest, root: Path, secret_values: Mapping[tuple[str, str], str]
) -> dict[str, str]:
    """The container's variables, with its projected secrets written under `root` and the paths to match."""
    pod = pod_of(deployment)
    (container,) = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    moved = {}
    for volume in pod["volumes"]:
        for source in volume.get("projected", {}).get("sources", []):
            for item in source["secret"]["items"]:
                inside = f"{mounts[volume['name']]}/{item['path']}"
                outside = root / inside.lstrip("/")
                outside.parent.mkdir(parents=True, exist_ok=True)
                outside.write_text(secret_values[source["secret"]["name"], item["key"]])
                moved[inside] = str(outside)
    values = {variable["name"]: variable["value"].replace("$$", "$") for variable in container["env"]}
    return {name: moved.get(value, value) for name, value in values.items()}


class ApiServer:
    """It validates and stores objects. No pod runs."""

    def __init__(self, kubeconfig: Path) -> None:
        self._kubeconfig = str(kubeconfig)
        self._folder = kubeconfig.parent
        self._cache = str(kubeconfig.parent / "cache")

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        program = kubernetes_program("kubectl")
        return run(program, *arguments, stdin=stdin, KUBECONFIG=self._kubeconfig, KUBECACHEDIR=self._cache)

    def helm(self, *arguments: str | Path, stdin: str = "") -> str:
        program = kubernetes_program("helm")
        return run(program, *arguments, stdin=stdin, KUBECONFIG=self._kubeconfig, KUBECACHEDIR=self._cache)

    def deploy(self, release: str, values: Mapping[str, Any]) -> str:
        """Installs or upgrades the chart, and gives its notes."""
        return self.helm("upgrade", "--install", release, CHART, "--values=-", stdin=json.dumps(values))

    def objects(self, kind: str, release: str) -> dict[str, Manifest]:
        """The release's objects of one kind, by name."""
        found = self.kubectl("get", kind, f"--selector=app.kubernetes.io/instance={release}", "--output=json")
        return {each["metadata"]["name"]: each for each in json.loads(found)["items"]}

    def evict(self, pod: str) -> None:
        """The request that `kubectl drain` makes for each pod of a node."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/default/pods/{pod}/eviction"
        self.kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction))

    def start_controllers(self) -> Process:
        """Kubernetes's own controllers, which make a Deployment's pods and keep disruption budgets."""
        options = [
            "--controllers=deployment,replicaset,disruption",
            "--leader-elect=false",
            "--secure-port=0",
        ]
        command = [
            kubernetes_program("kube-controller-manager"),
            f"--kubeconfig={self._kubeconfig}",
            *options,
        ]
        return Process(command, self._folder / "controllers.log")

    def define(self, kind: str, group: str) -> None:
        """Accept a custom resource, with any contents."""
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
        self.kubectl("create", "--filename=-", stdin=json.dumps(definition))
        self.kubectl("wait", "--for=condition=Established", f"crd/{plural}.{group}")


class Kubelet:
    """Runs a real daemon for each of a release's pods, and reports what its readiness probe answers."""

    def __init__(self, cluster: ApiServer, release: str, pipeline: Pipeline) -> None:
        self._cluster, self._release, self._pipeline = cluster, release, pipeline
        self.daemons: dict[str, Daemon] = {}
        self.ready: set[str] = set()

    def sync(self) -> None:
        pods = self._cluster.objects("pods", self._release)
        for name in self.daemons.keys() - pods.keys():
            self.daemons.pop(name).stop()
            self.ready.discard(name)
        for name, pod in pods.items():
            if name not in self.daemons:
                self.daemons[name] = self._pipeline.launch()
            daemon, probe = self.daemons[name], pod["spec"]["containers"][0]["readinessProbe"]
            is_ready = bool(daemon.state) and daemon.get(probe["httpGet"]["path"]).is_success
            if is_ready != (name in self.ready):
                self.ready ^= {name}
                status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(is_ready)}]}
                patch = json.dumps({"status": status})
                self._cluster.kubectl("patch", f"pod/{name}", "--subresource=status", f"--patch={patch}")


@contextmanager
def api_server(folder: Path) -> Iterator[ApiServer]:
    authority = Authority(folder)
    identity = authority.issue("apiserver")
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    url = f"https://127.0.0.1:{port}"
    etcd = [
        kubernetes_program("etcd"),
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    apiserver = [
        kubernetes_program("kube-apiserver"),
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--tls-cert-file={identity.certificate}",
        f"--tls-private-key-file={identity.key}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        f"--service-account-issuer={url}",
        f"--service-account-key-file={identity.certificate}",
        f"--service-account-signing-key-file={identity.key}",
    ]
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {"name": "test", "cluster": {"server": url, "certificate-authority": str(authority.certificate)}}
        ],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    trust = ssl.create_default_context(cafile=authority.certificate)

    with ExitStack() as stack:
        stack.callback(Process(etcd, folder / "etcd.log").kill)
        server = Process(apiserver, folder / "apiserver.log")
        stack.callback(server.kill)
        client = httpx.Client(verify=trust, trust_env=False, headers={"Authorization": f"Bearer {token}"})
        stack.enter_context(client)
        server.wait_until(lambda: answers(client, f"{url}/readyz"), "the API server", 180)
        yield ApiServer(folder / "kubeconfig")
