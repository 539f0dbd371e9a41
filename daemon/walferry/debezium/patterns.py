"""Turns Java's regular expressions and replacements into walferry's patterns and templates."""

import re

from walferry.debezium.options import REFERENCE, Options

_ITEM_TOKEN = re.compile(r"\\.|\[(?:\\.|[^]\\])*\]|\{[^}]*\}|.", re.DOTALL)
_DEPTH_CHANGE = {"(": 1, ")": -1}
_CORRECT_IT = "write the expression out, in the syntax that Java and Python's re module share"


def expressions(options: Options, name: str, *old_names: str) -> list[str]:
    """Takes an option that lists regular expressions."""
    found = (expression(options, name, item) for item in split(options.take(name, *old_names)))
    return [each for each in found if each]


def split(text: str) -> list[str]:
    """Splits at each comma that is neither escaped nor inside brackets."""
    items = [""]
    depth = 0
    for token in _ITEM_TOKEN.findall(text):
        depth += _DEPTH_CHANGE.get(token, 0)
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += "," if token == r"\," else token
    return [item.strip() for item in items if item.strip()]


def expression(options: Options, name: str, java: str) -> str:
    """The same expression for Python, to be matched whole. If there is none, the option is refused."""
    text = re.sub(r"\\Q(.*?)(?:\\E|$)", lambda found: re.escape(found[1]), java)
    text = re.sub(r"^(\(\?i\))?\^?|(?<!\\)\$$", "", text)
    text = re.sub(r"\(\?<(?=[A-Za-z])", "(?P<", text)
    if REFERENCE.search(java) or re.search(r"\[[^]]*(&&|\[)", re.sub(r"\\.", "", text)):
        options.refuse(name, f"{java} has a reference, or a class within a class.", _CORRECT_IT)
        return ""
    try:
        re.compile(f"(?:{text})")
    except (re.error, RecursionError, OverflowError) as error:
        options.refuse(name, f"{java} cannot be read: {error}.", _CORRECT_IT)
        return ""
    return text


def pattern(regex: str, *, dots: int) -> str:
    """A glob if one matches the same names, since globs are easier to read, and otherwise a `re:` pattern.

    `dots` is the number of dots in such a name: 1 for a table, and 2 for a column.
    """
    glob = regex.replace(r"\.", "\0").replace(".*", "*").replace("\0", ".")
    plain = re.fullmatch(r"(\w|\\\.|\.\*?)+", regex)
    return glob if plain and glob.count(".") == dots else f"re:{regex}"


def exact_case(regex: str) -> str:
    """A case-sensitive pattern. Routers and predicates are case-sensitive, unlike the lists of tables."""
    return f"re:(?-i:{regex})"


def either(regexes: list[str]) -> str:
    return f"(?:{'|'.join(regexes)})"


def all_but(regex: str) -> str:
    return f"re:(?!{regex}$).*"


def template(regex: str, replacement: str) -> str:
    """Java's replacement, with each group given by number. Raises ValueError if one does not exist."""
    compiled = re.compile(regex)

    def number(found: re.Match[str]) -> str:
        escaped, digit, name = found.groups()
        if escaped:
            return str(escaped)
        group = int(digit) if digit else compiled.groupindex.get(name)
        if group is None or group > compiled.groups:
            raise ValueError(f"{found[0]} names no group of {regex}.")
        return f"${{{group}}}" if replacement[found.end() :][:1].isdigit() else f"${group}"

    return re.sub(r"\\(.)|\$(\d)|\$\{([^}]*)\}", number, replacement)


def expand(found: re.Match[str], text: str) -> str:
    return re.sub(r"\$(\d)|\$\{(\d+)\}", lambda group: found[int(group[1] or group[2])] or "", text)


def literal_start(regex: str) -> str:
    """The literal prefix of everything that the expression matches. An unescaped dot counts as a dot."""
    depth = 0
    for token in _ITEM_TOKEN.findall(regex):
        depth += _DEPTH_CHANGE.get(token, 0)
        if token == "|" and not depth:
            return ""
    start = re.match(r"(?:(?:[\w.-]|\\[.-])(?![*?+{]))*", regex)
    return start[0].replace("\\", "") if start else ""
