"""Numbers the Protobuf fields of a value, so that each field keeps its number through migrations.

A consumer's compiled class knows a field only by its number, so a number must never pass to another column.
Using the column's attnum achieves that through drops, renames and type changes, with nothing to store.

Attnums are not always enough. A table that is restored from a dump, or swapped for a rebuilt one, has new
attnums. Tables that share a topic may disagree about them. And a change from before a migration may arrive
without any. So the attnums are checked against the subject's versions in the registry. If the latest version
cannot have been numbered from them, fields keep their numbers by name instead.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice

from walferry.records.formats.proto_file import ProtoFile, ProtoMessage, java_package, parse

_FIRST_ADDED = 2000  # for a field beside the columns, such as __op; no attnum exceeds 1600
_VERSIONS_SEARCHED = 20


def first_version(unnumbered: ProtoFile) -> ProtoFile:
    return _successor(unnumbered, [])


def revised(unnumbered: ProtoFile, texts: Iterator[str]) -> str:
    """The text to register, given the subject's versions, newest first. It may be one of them."""
    unread = _ours(islice(texts, _VERSIONS_SEARCHED))
    versions: dict[str, ProtoFile] = {}
    # The latest usually fits. An older one does when the stream repeats changes from before a migration.
    for more in (islice(unread, 1), unread):
        versions.update(more)
        successor = _successor(unnumbered, list(versions.values()))
        if known := next((text for text, each in versions.items() if _describes(each, successor)), None):
            return known
    return str(successor)


def revised_key(file: ProtoFile, texts: Iterator[str]) -> str:
    """Like `revised`, for a key. One that was registered without a Java package must keep its schema's id."""
    if any(version == file for _, version in _ours(texts)):
        return str(file)
    return str(replace(file, java_package=java_package(file.package)))


def _ours(texts: Iterator[str]) -> Iterator[tuple[str, ProtoFile]]:
    for text in texts:
        with suppress(ValueError):  # another producer's version: the registry judges whether ours may follow
            yield text, parse(text)


def _describes(version: ProtoFile, wanted: ProtoFile) -> bool:
    """Whether `version` already says what `wanted` does. Messages that no field uses are ignored."""
    return (version.package, version.root) == (wanted.package, wanted.root) and all(
        name in version.messages and version.messages[name].fields == wanted.messages[name].fields
        for name in _reachable(wanted, wanted.root)
    )


def _reachable(file: ProtoFile, name: str) -> set[str]:
    nested = {each.type for each in file.messages[name].fields.values()} & file.messages.keys()
    return {name}.union(*(_reachable(file, each) for each in nested))


def _successor(unnumbered: ProtoFile, versions: Sequence[ProtoFile]) -> ProtoFile:
    messages = {
        name: _numbered(message, [each.messages[name] for each in versions if name in each.messages])
        for name, message in unnumbered.messages.items()
    }
    # Confluent's registry counts the removal of a message as incompatible, even of one that no field uses.
    inherited = versions[0].messages if versions else {}
    messages |= {name: inherited[name] for name in inherited if name not in messages}
    # Programs have compiled the subject's earlier versions, so its classes stay in their Java package.
    is_same_package = bool(versions) and versions[0].package == unnumbered.package
    java = versions[0].java_package if is_same_package else java_package(unnumbered.package)
    return ProtoFile(unnumbered.package, messages, java)


def _numbered(message: ProtoMessage, history: Sequence[ProtoMessage]) -> ProtoMessage:
    attnums = message.attnums
    if attnums is None:
        return message
    latest = history[0] if history else ProtoMessage({})
    used = {*latest.reserved, *(each.number for version in history for each in version.fields.values())}
    numbers: dict[str, int] = {}
    for name, number in _claims(message, attnums, history, used):
        if name not in numbers and number not in numbers.values():
            numbers[name] = number

    used |= set(numbers.values())
    previous, has_columns = 0, any(attnums.values())
    for name, attnum in attnums.items():
        if name not in numbers:
            start = _FIRST_ADDED if has_columns and not attnum else previous % _FIRST_ADDED + 1
            numbers[name] = next(number for number in count(start) if number not in used)
            used.add(numbers[name])
        previous = numbers[name]
    fields = {name: each._replace(number=numbers[name]) for name, each in message.fields.items()}
    return ProtoMessage(fields, frozenset(used - set(numbers.values())))


def _claims(
    message: ProtoMessage, attnums: Mapping[str, int], history: Sequence[ProtoMessage], used: set[int]
) -> Iterator[tuple[str, int]]:
    """The numbers that fields may have, the strongest claim first."""
    latest = history[0] if history else ProtoMessage({})
    known = {name: each.number for name, each in latest.fields.items()}
    by_attnum = _types(message) != _types(latest) and _is_same_table(attnums, known)
    by_name = [name for name, attnum in attnums.items() if not (by_attnum and attnum)]
    yield from ((name, known[name]) for name in by_name if name in known)
    if by_attnum:
        yield from ((name, attnum) for name, attnum in attnums.items() if attnum in known.values())
    for version in history[1:]:
        for name, (kind, number, _) in version.fields.items():
            if number == attnums.get(name) or (name in by_name and kind == message.fields[name].type):
                yield name, number
    if not by_attnum:
        yield from _renamed(list(attnums), known)
    yield from ((name, attnum) for name, attnum in attnums.items() if attnum and attnum not in used)


def _renamed(names: Sequence[str], known: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """Finds renames. Columns are added only at the end, so a new name before a known one is a rename."""
    vanished = _runs_before(list(known), set(names))
    for follower, new in _runs_before(names, set(known)).items():
        if known[follower] < _FIRST_ADDED and len(new) == len(vanished[follower]):
            yield from zip(new, map(known.__getitem__, vanished[follower]), strict=True)


def _runs_before(names: Sequence[str], common: set[str]) -> dict[str, list[str]]:
    """For each common name, the other names that directly precede it."""
    runs: dict[str, list[str]] = {}
    run: list[str] = []
    for name in names:
        if name in common:
            runs[name], run = run, []
        else:
            run.append(name)
    return runs


def _types(message: ProtoMessage) -> dict[str, str]:
    return {name: each.type for name, each in message.fields.items()}


def _is_same_table(attnums: Mapping[str, int], known: Mapping[str, int]) -> bool:
    """Whether the known numbers can be the attnums of this same table.

    Within one table, a name can move only to a later column, which is new or has given up its own name.
    """
    kept = {number for name, number in known.items() if name in attnums}
    moved = [(known[name], attnum) for name, attnum in attnums.items() if attnum and name in known]
    return any(attnums.values()) and all(now == was or (now > was and now not in kept) for was, now in moved)
