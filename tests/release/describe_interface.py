"""Prints, as JSON, what the walferry on the path offers to programs. Every version runs this same file.

Its standard input has the environments to load, by name, and its arguments are the public packages.
"""

import dataclasses
import importlib
import inspect
import json
import sys

import typer.main

from walferry import protocol
from walferry.cli.app import app
from walferry.errors import SetupError
from walferry.settings import Settings, load


def plain(value):
    if isinstance(value, tuple):
        return [plain(each) for each in value]
    return value.get_secret_value() if hasattr(value, "get_secret_value") else str(value)


def loaded(environment):
    try:
        settings = load(environment)
    except SetupError as error:
        return {"refused": str(error)}
    values = {name: plain(getattr(settings, name)) for name in Settings.model_fields}
    if "transforms" in values:  # how a parsed step prints is not promised
        values["transforms"] = len(values["transforms"])
    return values


def commands():
    program = typer.main.get_command(app)
    return {
        name: {
            option: {
                "required": each.required,
                "values": each.nargs,
                "is_flag": getattr(each, "is_flag", False),
                "default": repr(each.default),
            }
            for place, each in enumerate(command.params)
            for option in ([*each.opts, *each.secondary_opts] if each.opts[0][0] == "-" else [f"#{place}"])
        }
        for name, command in {"": program, **program.commands}.items()
    }


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # one that is inherited from a built-in type
        return []
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in found
    ]


def public_names():
    for package in map(importlib.import_module, sys.argv[1:]):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield path, parameters(value) if inspect.isfunction(value) or inspect.isclass(value) else []
            if inspect.isclass(value):
                fields = (
                    [each.name for each in dataclasses.fields(value)]
                    if dataclasses.is_dataclass(value)
                    else []
                )
                for member in {*fields, *inspect.get_annotations(value), *dir(value)}:
                    if not member.startswith("_"):
                        inner = getattr(value, member, None)
                        yield (
                            f"{path}.{member}",
                            parameters(inner) if inspect.isfunction(inner) or inspect.ismethod(inner) else [],
                        )


if __name__ == "__main__":
    described = {
        "file": protocol.__file__,
        "settings": {name: loaded(environment) for name, environment in json.load(sys.stdin).items()},
        "commands": commands(),
        "names": dict(public_names()),
    }
    print(json.dumps(described))
