"""The commands of docs/tutorial.md run as they are written, and print what the page shows."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.ports import free_port
from tests.support.process import Process
from tests.support.tools import ROOT
from tests.support.waiting import wait_until

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()
END_OF_STEP = "--- end of step ---"


def steps(page):
    """Each block of commands, with the output that the page shows after it, if any."""
    found = []
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```$", page, re.DOTALL | re.MULTILINE):
        if language == "sh":
            found.append((code, ""))
        else:
            assert language == "text", f"the test does not know what to do with:\n{code}"
            found[-1] = (found[-1][0], found[-1][1] + code)
    return found


def is_shown(expected, output):
    """On the page, `...` stands for any text, and no line ends with spaces."""
    pattern = ".*".join(map(re.escape, expected.split("...")))
    return bool(re.search(pattern, re.sub(r" +$", "", output, flags=re.MULTILINE), re.DOTALL))


def kill_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def press_ctrl_c(terminal):
    """Waits for the terminal's programs too, since make can exit before they have cleaned up."""
    if terminal.running:
        programs = psutil.Process(terminal.pid).children(recursive=True)
        os.killpg(terminal.pid, signal.SIGINT)
        terminal.wait_exit()
        wait_until(lambda: not any(each.is_running() for each in programs), "the servers to stop")


@pytest.fixture
def clone(tmp_path):
    """A clone in which make finds walferry installed already, in the environment that runs this test."""
    folder = tmp_path / "clone"
    (folder / ".venv").mkdir(parents=True)
    for name in ("Makefile", "pyproject.toml", "setup.py", "demo", "deploy", "tests"):
        (folder / name).symlink_to(ROOT / name)
    for name in ("bin", "lib", "pyvenv.cfg"):
        (folder / ".venv" / name).symlink_to(Path(sys.prefix) / name)
    (folder / ".venv" / ".installed").touch()
    return folder


@pytest.mark.extended
def test_the_tutorial_ends_with_a_mirrored_table_that_has_survived_its_migration(clone, tmp_path, cleanup):
    port = str(free_port())
    (start_servers, ready), *rest = steps(TUTORIAL.replace("8080", port))
    ours = {"WALFERRY_HTTP_PORT": port, "WALFERRY_CHECK_SECONDS": "0.2", "no_proxy": "127.0.0.1"}
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("WALFERRY_", "PG", "MAKE"))}
    options = {"cwd": clone, "env": inherited | ours | {"PSQLRC": os.devnull}}

    first = Process(["bash", "-c", start_servers], tmp_path / "first-terminal", **options)
    cleanup.callback(press_ctrl_c, first)
    first.wait_until(lambda: is_shown(ready, first.output), "the servers to start", 240)

    script = "".join(f"{commands}echo '{END_OF_STEP}'\n" for commands, _ in rest)
    second = Process(["bash", "-e", "-c", script], tmp_path / "second-terminal", **options)
    cleanup.callback(kill_group, second)
    assert second.wait_exit(120) == 0, second.output

    *outputs, _ = second.output.split(END_OF_STEP)
    for (commands, expected), output in zip(rest, outputs, strict=True):
        assert is_shown(expected, output), f"{commands}\nprinted:\n{output}\nand not:\n{expected}"

    press_ctrl_c(first)
    assert not (clone / "build" / "servers.env").exists()
