"""Functions in the forms that Python allows: decorated, made by a factory, or in a package."""

import decimal
import importlib
import sys
import textwrap
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import wait_until
from tests.support.wire import brief, encoder, insert, run
from walferry.errors import SetupError, UnpublishableError
from walferry.user_code import RunningCalls, code_digest

PRELUDE = """
import asyncio, decimal, functools, threading, typing

def null_safe(function):
    @functools.wraps(function)
    def wrapper(value):
        return None if value is None else function(value)
    return wrapper
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module, and gives its name."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        name = f"steps_{uuid.uuid4().hex}"
        (tmp_path / f"{name}.py").write_text(PRELUDE + textwrap.dedent(source))
        importlib.invalidate_caches()
        return name

    return write


def computed(stream):
    return brief(run(stream, insert(1, "ab")))[0][3]["x"]


@pytest.mark.parametrize(
    "source",
    [
        "@null_safe\ndef f(v) -> str | None: return v + '1'",
        "@functools.singledispatch\ndef f(v, id) -> str: return f'{v}{id}'",
        "@functools.lru_cache\ndef f(v, id) -> typing.Optional['str']: return f'{v}{id}'",
        "def f(v, /, *, id) -> typing.Annotated[str, 'note']: return f'{v}{id}'",
        "def f(*, v: 'Unknown', id=5) -> str: return f'{v}{id}'",
    ],
)
def test_any_kind_of_parameter_gets_its_column_through_a_decorator(module, source):
    assert computed(encoder(transforms=f"compute x={module(source)}:f")) == "ab1"


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("f = functools.partial(max, 1)", "is a partial, and not a function"),
        ("async def f(v) -> str: yield v", "is no plain function"),
        ("def f(v) -> [str]: return [v]", "no field can have the type"),
        ("def f(v, rate=19) -> str: return v", "takes rate"),
        ("raise asyncio.CancelledError", "raised CancelledError at line"),
    ],
)
def test_what_cannot_be_called_on_a_row_is_refused_with_its_cause(module, source, complaint):
    with pytest.raises(SetupError, match=complaint):
        encoder(transforms=f"compute x={module(source)}:f")


@pytest.mark.parametrize("error", ["SystemExit", "asyncio.CancelledError", "GeneratorExit", "StopIteration"])
def test_every_kind_of_exception_is_a_fault_of_the_table(module, error):
    name = module(f"def f(v) -> str: raise {error}(v)")
    with pytest.raises(UnpublishableError, match=f"raised {error.rpartition('.')[2]} at line"):
        computed(encoder(transforms=f"compute x={name}:f"))


def test_the_rounding_that_a_module_sets_holds_on_every_thread_and_for_nothing_else(module):
    name = module("""
        decimal.getcontext().rounding = decimal.ROUND_HALF_UP
        def f(id) -> str:
            return str((decimal.Decimal(id) / 8).quantize(decimal.Decimal("0.01")))
    """)
    with decimal.localcontext() as ours, ThreadPoolExecutor(1) as worker:
        stream = encoder(transforms=f"compute x={name}:f")
        [(*_, copied)] = brief(worker.submit(stream.plans[1].copied, [b"1\tab\n"], 1).result())
        assert computed(stream) == copied["x"] == "0.13"
        assert ours.rounding == decimal.ROUND_HALF_EVEN


@pytest.mark.parametrize("envelope", ["debezium", "flat"])
@pytest.mark.parametrize("parameters", ["origin", "origin, v", "seen, origin"])
def test_a_function_can_take_a_field_that_a_step_added(module, parameters, envelope):
    name = module(f"def f({parameters}) -> str: return origin.upper()")
    steps = f"add origin={{table}}; add-null seen=timestamp; compute x={name}:f"
    stream = encoder(transforms=steps, envelope=envelope)
    plan = stream.plans[1]
    records = [*run(stream, insert(1, "ab")), *plan.copied([b"1\tab\n"], 1)]
    assert [plan.row(value)["x"] for _, _, value, _ in records] == ["T", "T"]


def test_a_call_that_hangs_in_a_shared_decorator_has_the_name_of_its_own_function(module):
    name = module("""
        GO = threading.Event()
        def throttled(function):
            return functools.wraps(function)(lambda v: GO.wait() and function(v))
        @throttled
        def first(v) -> bool: return True
        @throttled
        def second(v) -> bool: return True
    """)
    stream, calls = encoder(transforms=f"where {name}:first; where {name}:second"), RunningCalls()
    thread = threading.Thread(target=run, args=(stream, insert(1, "a")))
    thread.start()
    try:
        wait_until(calls.current, "the call", timeout=5)
        assert [call.reference for call in calls.current()] == [f"{name}:first"]
    finally:
        sys.modules[name].GO.set()
        thread.join()


@pytest.mark.parametrize("changed", ["__init__.py", "rates/__init__.py", "rates/vat.py"])
def test_the_digest_covers_each_package_on_the_way_to_a_module(tmp_path, monkeypatch, changed):
    name = f"steps_{uuid.uuid4().hex}"
    (tmp_path / name / "rates").mkdir(parents=True)
    (tmp_path / name / "fields.py").write_text(f"import {name}.rates.vat\n")
    for file in ("__init__.py", "rates/__init__.py", "rates/vat.py"):
        (tmp_path / name / file).write_text("RATE = 19\n")
    monkeypatch.syspath_prepend(tmp_path)
    before = code_digest.__wrapped__(f"{name}.fields")
    (tmp_path / name / changed).write_text("RATE = 20\n")
    assert code_digest.__wrapped__(f"{name}.fields") != before


@pytest.mark.parametrize("script", ["raise RuntimeError", "print 'of Python 2'"])
def test_an_import_that_never_runs_cannot_keep_a_function_from_use(module, script):
    name = module(f"""
        def f(v) -> str: return v
        if __name__ == "__main__":
            from {module(script)} import main
            from .. import nothing
    """)
    assert computed(encoder(transforms=f"compute x={name}:f")) == "ab"
