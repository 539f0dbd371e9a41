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
        self._cache = str(kubeconfig.parent / "cache")

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        program = kubernetes_program("kubectl")
        return run(program, *arguments, stdin=stdin, KUBECONFIG=self._kubeconfig, KUBECACHEDIR=self._cache)

    def helm(self, *arguments: str | Path) -> str:
        program = kubernetes_program("helm")
        return run(program, *arguments, KUBECONFIG=self._kubeconfig, KUBECACHEDIR=self._cache)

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
