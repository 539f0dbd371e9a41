"""The programs that check what is shipped, and running them."""

import os
import shutil
import subprocess
from pathlib import Path

import httpx

from tests.support.fetch import conda_prefix

ROOT = Path(__file__).parents[2]


def kubernetes_program(name: str) -> Path:
    packages = ["kubernetes-server", "kubernetes-client", "kubernetes-helm", "etcd"]
    return conda_prefix("kubernetes", packages) / "bin" / name


def linter(name: str) -> Path:
    return conda_prefix("linters", ["actionlint", "docker-compose"]) / "bin" / name


def system_program(name: str) -> str:
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if path is None:
        raise FileNotFoundError(f"{name} is missing: install the Debian packages in .ci/packages.txt")
    return path


def run(*command: str | Path, stdin: str = "", **variables: str) -> str:
    """Return what a program prints, or raise with all of its output."""
    done = subprocess.run(
        command,
        input=stdin,
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise ChildProcessError(f"{Path(command[0]).name} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def answers(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(url).is_success
    except httpx.TransportError:
        return False
