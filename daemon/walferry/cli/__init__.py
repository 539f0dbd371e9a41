"""The command line. It builds the objects, and turns errors into exit codes."""

import ctypes
import gc
import importlib
import sys

_SWITCH_SECONDS = 0.0005  # a thread that talks to a server waits this long for the GIL after each answer
_M_ARENA_MAX = -8  # from glibc's malloc.h
_ARENAS = 2


def main() -> None:
    _share_arenas()
    # Imports make no garbage, and rows make no reference cycles, so frequent collections would waste time.
    gc.disable()
    _import_structlog_alone()
    from walferry.cli.app import run_command

    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    sys.setswitchinterval(_SWITCH_SECONDS)
    run_command()


def _share_arenas() -> None:
    """By default glibc gives each thread a heap, and what a thread has freed is of no use to the others."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # other C libraries have no such heaps
        mallopt(_M_ARENA_MAX, _ARENAS)


def _import_structlog_alone() -> None:
    """If it finds rich, it loads 6 MB of it, for tracebacks that would show local variables."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        importlib.import_module("structlog")
        del sys.modules["rich"]
