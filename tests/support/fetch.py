"""Downloads programs from conda-forge and Maven, once, into a cache that TEST_CACHE_DIR can move."""

import asyncio
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import rattler

# Not under the home folder: root runs PostgreSQL as `nobody`, who cannot enter it.
CACHE = Path(os.environ.get("TEST_CACHE_DIR", f"/var/tmp/walferry-cache-{os.getuid()}"))
SYSTEM_TRUST_STORE = Path("/etc/ssl/certs/java/cacerts")


def cached(name: str, recipe: Sequence[str], fill: Callable[[Path], None]) -> Path:
    """Return the folder that `fill` made for this recipe, making it first if no process has finished it."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(list(recipe)).encode()).hexdigest()[:8]}"
    # A marker rather than a rename, because conda writes the folder's final path into the programs.
    finished = folder / ".finished"
    if finished.exists():
        return folder
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            print(f"Fetching {name} into {folder}", file=sys.stderr, flush=True)
            started = time.monotonic()
            if folder.exists():
                shutil.rmtree(folder)
            folder.mkdir()
            fill(folder)
            finished.touch()
            print(f"Fetched {name} in {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    return folder


def conda_prefix(name: str, specs: Sequence[str]) -> Path:
    """Return a prefix that holds these conda-forge packages; their programs are in its `bin`."""

    async def install(prefix: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=CACHE / "conda-index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, target_prefix=prefix, cache_dir=CACHE / "conda-packages")

    return cached(name, specs, lambda prefix: asyncio.run(install(prefix)))


def java_home() -> Path:
    return _java_prefix() / "lib" / "jvm"


def java() -> Path:
    return java_home() / "bin" / "java"


def maven_libs(name: str, coordinates: Sequence[str]) -> Path:
    """Return a folder with each `group:artifact:version[:type[:classifier]]` and what it needs to run."""

    def copy_dependencies(folder: Path) -> None:
        (folder / "pom.xml").write_text(_pom(coordinates))
        environment = {**os.environ, "JAVA_HOME": str(java_home())}
        if SYSTEM_TRUST_STORE.exists():  # conda's JDK would ignore a company's own certificate authority
            environment.setdefault("MAVEN_OPTS", f"-Djavax.net.ssl.trustStore={SYSTEM_TRUST_STORE}")
        command = [
            _java_prefix() / "bin" / "mvn",
            "--batch-mode",
            "dependency:copy-dependencies",
            "-DincludeScope=runtime",
            f"-DoutputDirectory={folder}",
        ]
        _run_maven(command, folder, environment)

    return cached(name, coordinates, copy_dependencies)


def _java_prefix() -> Path:
    return conda_prefix("java", ["openjdk=21", "maven"])


def _pom(coordinates: Sequence[str]) -> str:
    def dependency(coordinate: str) -> str:
        tags = ("groupId", "artifactId", "version", "type", "classifier")
        parts = zip(tags, coordinate.split(":"), strict=False)
        return "<dependency>" + "".join(f"<{tag}>{text}</{tag}>" for tag, text in parts) + "</dependency>"

    return (
        "<project><modelVersion>4.0.0</modelVersion>"
        "<groupId>walferry</groupId><artifactId>libs</artifactId><version>0</version>"
        f"<dependencies>{''.join(map(dependency, coordinates))}</dependencies></project>"
    )


def _run_maven(command: Sequence[str | Path], folder: Path, environment: dict[str, str]) -> None:
    """Show a dot for each download, and Maven's own output only if it fails."""
    output = []
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as maven:
        for line in maven.stdout:
            output.append(line)
            if "Downloaded from" in line:
                print(".", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    if maven.returncode:
        raise RuntimeError(f"Maven could not fill {folder}:\n{''.join(output[-30:])}")
