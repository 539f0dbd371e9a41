"""The user's own Python, which the steps `compute` and `where` name: importing it, and watching it run.

A module is imported once in a process, so changed code takes effect at the next start.
"""

import ast
import decimal
import hashlib
import importlib
import importlib.util
import inspect
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextvars import Context
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

_INSTALLED = (
    sysconfig.get_path("stdlib"),
    *(folder for folder in sys.path if Path(folder).name in ("site-packages", "dist-packages")),
)
_references: dict[CodeType, str] = {}
"""The code that calls each of the user's functions, and how the steps name that function."""

_imports = Context()
"""The user's modules are imported in this, so that what they set at their top does not hold for us."""
_importing = threading.Lock()  # only one thread at a time can be in a context


class UnusableFunction(Exception):
    """A function cannot serve as a step. The message says why, and `fix` what to do."""

    def __init__(self, why: str, fix: str) -> None:
        super().__init__(why)
        self.fix = fix


def import_function(reference: str) -> Callable[..., object]:
    """The function that `module:function` names. Raises UnusableFunction."""
    module_name, _, name = reference.partition(":")
    try:
        with _importing:
            module = _imports.run(importlib.import_module, module_name)
    except ModuleNotFoundError as error:
        raise UnusableFunction(
            f"there is no module {error.name}", "install it, or add its folder to PYTHONPATH"
        ) from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # noqa: BLE001 - the user's module may raise anything
        raise UnusableFunction(
            f"importing {module_name} raised {describe_failure(error)}",
            f"see why with `python -c 'import {module_name}'`",
        ) from None
    function: Callable[..., object] | None = getattr(module, name, None)
    if function is None:
        raise UnusableFunction(f"module {module_name} has no function {name}", "correct the name")
    plain = inspect.unwrap(function)
    if not inspect.isfunction(plain):
        raise UnusableFunction(
            f"{reference} is a {type(plain).__name__}, and not a function",
            "name a function that is written with `def`, which may call it",
        )
    if plain.__code__.co_flags & (inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        raise UnusableFunction(f"{reference} is no plain function", "remove its `async` or its `yield`")
    return function


class CallContext(threading.local):
    """Runs one function, on any thread, with what its module has set, such as the rounding of `decimal`.

    Otherwise that would hold only on the importing thread, and a copy of a row would get another result.
    """

    def __init__(self, imported: Context) -> None:
        self.run = _detached(imported).run


def call_context() -> CallContext:
    """For a function that has just been imported."""
    return CallContext(_detached(_imports))


def _detached(context: Context) -> Context:
    """A copy that does not share `decimal`'s settings, which are changed in place."""
    copy = context.copy()
    copy.run(lambda: decimal.setcontext(decimal.getcontext().copy()))
    return copy


def watch(caller: Callable[..., object], reference: str) -> None:
    """Has `RunningCalls` report each call of `caller` under this name.

    It gets code of its own for that. The user's would not do: decorators and factories share theirs.
    """
    caller.__code__ = caller.__code__.replace(co_name=reference)
    _references[caller.__code__] = reference


def describe_failure(error: BaseException) -> str:
    """An exception's type, and where it was raised. Its message is left out, since that may quote a value."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if not frame.filename.startswith((*_INSTALLED, "<"))] or frames
    where = f" at line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""
    return type(error).__name__ + where


@cache
def code_digest(module_name: str) -> str:
    """A digest of an imported module's file, and of the user's own modules that it imports at any depth.

    Those are the ones in its package, and any that were not installed as a library.
    """
    package = module_name.partition(".")[0]
    files: dict[str, str] = {}
    waiting = [module_name]
    while waiting:
        name = waiting.pop()
        if "." in name:  # importing a module runs the package that it is in
            waiting.append(name.rpartition(".")[0])
        if name in files or not (spec := _own_module(name, package)):
            continue
        content = Path(str(spec.origin)).read_bytes()
        files[name] = hashlib.sha256(content).hexdigest()
        if str(spec.origin).endswith(".py"):
            waiting += _imported_names(content, spec.parent or "")
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]


def _own_module(name: str, package: str) -> ModuleSpec | None:
    top, parent = name.partition(".")[0], name.rpartition(".")[0]
    if top == "walferry" or (parent and top != package and not _is_uninstalled(top)):
        return None
    spec = _find_module(name)
    if spec is None or not spec.has_location or not Path(str(spec.origin)).is_file():
        return None
    return spec if top == package or not str(spec.origin).startswith(_INSTALLED) else None


def _is_uninstalled(package: str) -> bool:
    spec = _find_module(package) if package != "__main__" else None
    folders = (spec.submodule_search_locations if spec else None) or ()
    return any(not folder.startswith(_INSTALLED) for folder in folders)


def _find_module(name: str) -> ModuleSpec | None:
    """None for a name inside a module, and for an import that would fail. It runs only packages' code."""
    if parent := name.rpartition(".")[0]:
        package = _find_module(parent)
        if package is None or package.submodule_search_locations is None:
            return None
    try:
        with _importing:
            return _imports.run(importlib.util.find_spec, name)
    except (Exception, SystemExit):  # noqa: BLE001 - a function that needs this import will raise it again
        return None


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    """Each name that an import statement mentions, and that may be a module."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a file that cannot run imports nothing
        return
    depth = len(package.split(".")) if package else 0
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= depth:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


class RunningCall(NamedTuple):
    """A call of a user's function that has not returned."""

    reference: str
    thread: int
    seconds: float
    """For how long it has been seen to run."""


class RunningCalls:
    """Finds the calls that hang by looking at the threads' stacks now and then, at no cost to a call."""

    def __init__(self) -> None:
        self._first_seen: dict[FrameType, float] = {}
        self._lock = threading.Lock()

    def current(self) -> list[RunningCall]:
        if not _references:
            return []
        with self._lock:
            now = time.monotonic()
            calls = {thread: _outermost_call(frame) for thread, frame in sys._current_frames().items()}
            self._first_seen = {frame: self._first_seen.get(frame, now) for frame in calls.values() if frame}
            return [
                RunningCall(_references[frame.f_code], thread, now - self._first_seen[frame])
                for thread, frame in calls.items()
                if frame
            ]


def _outermost_call(innermost: FrameType) -> FrameType | None:
    calls = [frame for frame, _ in traceback.walk_stack(innermost) if frame.f_code in _references]
    return calls[-1] if calls else None
