"""A user's function as a step sees it: the fields that it takes, and the type that it gives."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from walferry.records.transforms.results import KNOWN_TYPES, ResultType, result_type
from walferry.user_code import (
    CallContext,
    UnusableFunction,
    call_context,
    code_digest,
    describe_failure,
    import_function,
)


@dataclass(frozen=True, eq=False)
class UserFunction:
    """The function of a `compute` or a `where` step."""

    reference: str
    """As `module:function`."""
    run: Callable[..., object]
    """Takes the values of `parameters`, in their order."""
    context: CallContext
    parameters: tuple[str, ...]
    result: ResultType
    digest: str
    """Of its code. When that changes, the table's records may have to."""


@cache
def user_function(reference: str) -> UserFunction:
    """Imports the function, the first time. Raises UnusableFunction."""
    run = import_function(reference)
    signature = inspect.signature(run)
    kinds = [each.kind for each in signature.parameters.values()]
    if not kinds or inspect.Parameter.VAR_POSITIONAL in kinds or inspect.Parameter.VAR_KEYWORD in kinds:
        raise UnusableFunction(
            f"the parameters of {reference} do not name columns",
            "give it one parameter for each column that it needs, with no `*args` or `**kwargs`",
        )
    result = result_type(_return_annotation(reference, run, signature))
    if result is None:
        raise UnusableFunction(
            f"no field can have the type that {reference} returns",
            f"annotate it with one of {KNOWN_TYPES}, or a list of one, and add `| None` if it gives nulls",
        )
    context, parameters = call_context(), tuple(signature.parameters)
    digest = code_digest(reference.partition(":")[0])
    return UserFunction(reference, _by_position(run, signature), context, parameters, result, digest)


def _by_position(run: Callable[..., object], signature: inspect.Signature) -> Callable[..., object]:
    """Only a keyword-only parameter is passed by name, since a decorator's wrapper may have other names."""
    keywords = [name for name, each in signature.parameters.items() if each.kind is each.KEYWORD_ONLY]
    if not keywords:
        return run
    first = len(signature.parameters) - len(keywords)
    return lambda *values: run(*values[:first], **dict(zip(keywords, values[first:], strict=True)))


def _return_annotation(reference: str, run: Callable[..., object], signature: inspect.Signature) -> object:
    if signature.return_annotation is signature.empty:
        raise UnusableFunction(f"{reference} has no return annotation", "add one, such as `-> str | None`")

    # The parameters' annotations are left alone, since they may name types that only a checker imports.
    def returning() -> None: ...

    returning.__annotations__ = {"return": signature.return_annotation}
    try:
        return typing.get_type_hints(returning, inspect.unwrap(run).__globals__)["return"]
    except Exception as error:  # noqa: BLE001 - an annotation in quotes is the user's code
        raise UnusableFunction(
            f"the return annotation of {reference} raised {describe_failure(error)}",
            "import its type at the top of the module",
        ) from None
