"""Binds a table's `compute` and `where` steps to the kernel, which calls them for each row.

The kernel writes a function's fields as JSON, and the consumer's converters read them. So a function gets
just what a consumer would: hashed or masked if the field is, and by the same code.
"""

from collections.abc import Callable

from walferry.errors import SetupError, UnpublishableError
from walferry.records._kernel import Call, Variant
from walferry.records.plans.field_types import FieldTypes
from walferry.records.schema_records import TypeRecord
from walferry.records.table import Table
from walferry.records.transforms import binding
from walferry.records.transforms.chain import TableLayout
from walferry.records.transforms.layout import Cell, FunctionCall, Part, RecordLayout
from walferry.records.transforms.results import WrongResult
from walferry.user_code import describe_failure, watch


def kernel_calls(layout: TableLayout, created: RecordLayout) -> list[Call]:
    """`created` is the layout of an insert's record. Raises SetupError for an unusable argument."""
    return [_kernel_call(call, layout, created) for call in created.calls]


def _kernel_call(call: FunctionCall, layout: TableLayout, created: RecordLayout) -> Call:
    table, settings, plain_json = layout.table, layout.context.settings, layout.context.formats["json"]
    target = call.column.position if call.column else -1
    if call.arguments is None:
        return Call(bytes, None, target)
    for name, argument in call.arguments.items():
        if not isinstance(argument.value, Cell) and not _is_constant(name, created.calls.index(call), layout):
            raise SetupError(
                f"the field {name} of {table}, which {call.function.reference} takes, is no column",
                why="A copy of the row would then get another result than its change did.",
                fix="give the function only columns, and the fields that `compute` or `add` made",
                reason="table",
            )
    field_types, cell_types = FieldTypes(settings), created.cell_types(table)
    types = {name: field_types.describe(part, cell_types) for name, part in call.arguments.items()}
    schema, value = binding.bound(Part.struct(call.arguments), plain_json, table, settings)
    return Call(_caller(call, types, table), plain_json.template(schema, value, "", ""), target)


def _is_constant(name: str, index: int, layout: TableLayout) -> bool:
    """Whether this argument of the table's call number `index` is one text, or null, in every record."""
    calls = [
        layout.record(variant).calls[index] for variant in (Variant.CREATE, Variant.READ, Variant.UPDATE)
    ]
    first, *others = (call.arguments[name].value for call in calls if call.arguments)
    return isinstance(first, str | None) and all(each == first for each in others)


def _caller(call: FunctionCall, types: dict[str, TypeRecord], table: Table) -> Callable[[bytes], object]:
    """A function from the JSON of the arguments to a computed cell's text, or to a `where` step's verdict."""
    # A pipeline without functions should not pay for importing these.
    import msgspec
    from msgspec.structs import astuple

    from walferry.records.reading.converters import converter, json_kind

    kinds = [(name, json_kind(record)) for name, record in types.items()]
    decode = msgspec.json.Decoder(msgspec.defstruct("Arguments", kinds, gc=False)).decode
    found = [converter(record, is_json=True, text=False) for record in types.values()]
    converters = [(index, convert) for index, convert in enumerate(found) if convert]
    run, context = call.function.run, call.function.context
    text_of, is_filter = call.function.result.text, call.column is None

    def call_function(document: bytes) -> object:
        try:
            arguments = [*astuple(decode(document))]
            for index, convert in converters:
                if arguments[index] is not None:
                    arguments[index] = convert(arguments[index])
            result = context.run(run, *arguments)
            if is_filter and (result is True or result is False):
                return result
            text = text_of(result)
            return None if text is None else text.encode()
        except WrongResult as wrong:
            fault = f"returned {wrong}"
        except KeyboardInterrupt:  # Ctrl-C in a command
            raise
        except BaseException as error:  # noqa: BLE001 - the user's function may raise anything
            fault = f"raised {describe_failure(error)}"
        # Outside the handler, so that an exception which quotes a value does not become this one's context.
        raise UnpublishableError(
            f"function {call.function.reference} {fault}, for a row of {table}",
            why="Skipping the row would leave the topic wrong, so the table's later changes wait too.",
            fix="correct the function, and restart walferry",
            reason="function",
        )

    watch(call_function, call.function.reference)
    return call_function
