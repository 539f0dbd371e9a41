"""The releases, built from this repository's history. They run on the libraries that are installed today."""

import subprocess
import sys
from pathlib import Path

from tests.support.fetch import cached

COMMITS = {
    "0.1.0": "d1ed6dd8c2a59c3770a773904e76de483330efb9",
    "0.2.0": "0478ad59c5ca8e2337c8db6ad582959d4d19b7c9",
}
RELEASES = list(COMMITS)
_ROOT = Path(__file__).parents[2]


def released_python(release: str) -> tuple[str, ...]:
    """A command like `python`, in which `import walferry` gives the release."""
    commit = COMMITS[release]
    folder = cached(
        "release", [commit, sys.implementation.cache_tag], lambda folder: _install(commit, folder)
    )
    return ("env", f"PYTHONPATH={folder / 'site'}", sys.executable)


def released_walferry(release: str) -> tuple[str, ...]:
    """The release's `walferry` command, for `Pipeline.program`."""
    return (*released_python(release), "-m", "walferry")


def released_manual(release: str, page: str) -> str:
    """The text that a page under docs/ had in the release."""
    return subprocess.check_output(["git", "-C", _ROOT, "show", f"{COMMITS[release]}:docs/{page}"], text=True)


def _install(commit: str, folder: Path) -> None:
    archive = folder / "walferry.tar"
    git = ["git", "-C", _ROOT, "archive", "--prefix=walferry/", f"--output={archive}", commit]
    if subprocess.run(git, check=False).returncode:
        raise RuntimeError("the tests need this repository's history: run `git fetch --unshallow`")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", f"--target={folder / 'site'}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, archive], check=True)
