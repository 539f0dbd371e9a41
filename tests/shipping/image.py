"""Builds the image with buildah and runs a pipeline from inside it. `make image` runs this, as root.

The base is IMAGE_BASE, or else a Debian made with debootstrap, so that no image has to be pulled.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.daemon import Pipeline
from tests.support.fetch import cached
from tests.support.kafka import Kafka
from tests.support.postgres import Postgres
from tests.support.tools import ROOT, run, system_program

DEBOOTSTRAP = ["--variant=minbase", "--include=python3-venv,libpython3-dev,ca-certificates", "trixie"]
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# What a container engine would do: a read-only root with /dev, /proc and a writable /tmp.
ENTER = """
root=$1 user=$2; shift 2
mount --bind -o ro "$root" "$root"
mount --rbind /dev "$root/dev"
mount --rbind /proc "$root/proc"
mount -t tmpfs tmpfs "$root/tmp"
exec chroot --userspec="$user" "$root" "$@"
"""


class Image:
    def __init__(self, root: Path, config: dict) -> None:
        self.root = root
        self.config = config

    def inside(self, *command: str) -> list[str]:
        """The command line that runs this as the image's user, with the image's variables."""
        enter = ["unshare", "--mount", "sh", "-ec", ENTER, "enter", str(self.root), self.config["User"]]
        return [*enter, "env", *self.config["Env"], *command]

    def is_healthy(self, port: str) -> bool:
        _cmd, *check = self.config["Healthcheck"]["Test"]
        try:
            run(*self.inside(*check), WALFERRY_HTTP_PORT=port)
        except ChildProcessError:
            return False
        return True


@contextmanager
def built_image() -> Iterator[Image]:
    if os.getuid() != 0:
        raise PermissionError("building the image's base and entering the image need root")
    with tempfile.TemporaryDirectory(prefix="walferry-image-") as storage:
        buildah = [system_program("buildah"), "--storage-driver=vfs", f"--root={storage}/root"]
        buildah.append(f"--runroot={storage}/run")
        base = os.environ.get("IMAGE_BASE") or _import_debian(buildah)
        # The machine's certificate authorities, for a network that has one of its own.
        trust = [f"--volume={CERTIFICATES}:{CERTIFICATES}:ro", f"--build-arg=PIP_CERT={CERTIFICATES}"]
        options = ["--isolation=chroot", "--format=docker", f"--build-arg=BASE={base}", "--tag=walferry"]
        run(*buildah, "build", *options, *trust, ROOT)
        config = json.loads(run(*buildah, "inspect", "--type=image", "walferry"))["Docker"]["config"]
        container = run(*buildah, "from", "--pull-never", "localhost/walferry").strip()
        yield Image(Path(run(*buildah, "mount", container).strip()), config)


def check_contents(image: Image) -> None:
    user, _group = image.config["User"].split(":")
    assert int(user) > 0
    assert run(*image.inside("id", "-u")).strip() == user
    assert run(*image.inside("sh", "-c", "command -v cc gcc clang || true")) == ""
    assert run(*image.inside("sh", "-c", "test -w /var/tmp || echo read-only")).strip() == "read-only"
    assert image.config["Cmd"] == ["run"]
    assert "walferry" in run(*image.inside(*image.config["Entrypoint"], "--version"))
    run(*image.inside("python3", "-c", "import aws_msk_iam_sasl_signer"))


def check_pipeline(image: Image, pipeline: Pipeline) -> float:
    """Copy, stream and sweep from inside the image. Return the seconds that stopping took."""
    db = pipeline.db
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text)")
    db.execute("INSERT INTO t SELECT n, 'copied' FROM generate_series(1, 1000) n")
    pipeline.program = image.inside(*image.config["Entrypoint"])
    daemon = pipeline.start(tables="public.t")
    port = daemon.url.rpartition(":")[2]
    assert image.is_healthy(port)

    db.execute("UPDATE t SET v = 'streamed' WHERE id % 2 = 0")
    pipeline.assert_mirrors("t")
    db.execute("TRUNCATE t; INSERT INTO t VALUES (1, 'after a sweep, which writes to /tmp')")
    pipeline.assert_mirrors("t")

    started = time.monotonic()
    assert daemon.stop() == 0
    stopping = time.monotonic() - started
    assert not image.is_healthy(port)
    return stopping


def _import_debian(buildah: list[str]) -> str:
    def bootstrap(folder: Path) -> None:
        run(system_program("debootstrap"), *DEBOOTSTRAP, folder / "root")
        shutil.rmtree(folder / "root/var/cache/apt/archives")

    debian = cached("image-base", ["debootstrap", *DEBOOTSTRAP], bootstrap) / "root"
    container = run(*buildah, "from", "scratch").strip()
    run(*buildah, "add", container, debian, "/")
    run(*buildah, "config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
    run(*buildah, "commit", "--rm", "--format=docker", container, "base")
    return "localhost/base"


def main() -> None:
    print("Building the image, which takes a minute or two", file=sys.stderr)
    with built_image() as image, Postgres() as postgres, Kafka() as kafka:
        check_contents(image)
        with Pipeline(postgres.create_database(), kafka) as pipeline:
            stopping = check_pipeline(image, pipeline)
        print(f"The image copied, streamed and swept as user {image.config['User']} on a read-only root.")
        print(f"It stopped {stopping:.1f} s after SIGTERM.")


if __name__ == "__main__":
    main()
