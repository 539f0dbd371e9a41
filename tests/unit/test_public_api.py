"""A released name or argument must stay. To add one on purpose, add its line to the recorded file."""

import dataclasses
import inspect
from pathlib import Path

from walferry import consumer, protocol, replication

RECORDED = Path(__file__).with_name("data") / "public-api.txt"
BUILT_BY_USERS = ("AsyncConsumer", "Consumer", "Decoder", "ReplicationConnection", "Snapshot", "SqlSlots")


def arguments(function):
    bare = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    return str(inspect.Signature(bare))


def members(kind):
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    ours = [base for base in kind.__mro__ if base.__module__.startswith("walferry")]
    defined = [name for base in ours for name in (*inspect.get_annotations(base), *vars(base))]
    for name in dict.fromkeys([*fields, *defined]):
        if not name.startswith("_"):
            member = getattr(kind, name, None)
            yield name + (arguments(member) if inspect.isroutine(member) else "")


def described(package):
    for name in package.__all__:
        value, path = getattr(package, name), f"{package.__name__}.{name}"
        if inspect.isfunction(value):
            yield path + arguments(value)
        elif inspect.isclass(value) and value.__module__.startswith("walferry"):
            yield path + (arguments(value) if name in BUILT_BY_USERS else "")
            yield from (f"{path}.{member}" for member in members(value))
        else:
            yield path


def test_the_library_offers_exactly_what_is_recorded():
    names = [*described(protocol), *described(replication), *described(consumer)]
    assert names == RECORDED.read_text().splitlines()
