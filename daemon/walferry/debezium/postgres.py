"""Translates where the changes come from: the connection, the slot, and which tables."""

import re
from functools import partial
from urllib.parse import quote

from walferry.debezium import patterns
from walferry.debezium.options import Options, Variable

_URL_PARAMETERS = ("sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword")
_SERVER_TYPES = {"any": "", "primary": "read-write", "master": "read-write", "secondary": "standby"}
_COPYING_MODES = ("initial", "always", "when_needed", "exported")
_STREAM_ONLY_MODES = ("no_data", "never")


def connection(options: Options) -> None:
    env_file = options.env_file
    database = options.under("database.")
    escape = partial(quote, safe="")
    host, name, user = (_required(database, each) for each in ("hostname", "dbname", "user"))
    if re.fullmatch(r"[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", host):
        host = f"[{host}]"
    url: list[str | Variable] = ["postgresql://", *env_file.resolve(user, escape), "@"]
    url += env_file.resolve(f"{host}:{database.take('port') or 5432}", partial(quote, safe="[]:,"))
    url += ["/", *env_file.resolve(name, escape)]

    parameters = {each: database.take(each) for each in _URL_PARAMETERS}
    parameters["target_session_attrs"] = _SERVER_TYPES[database.choice("targetServerType", *_SERVER_TYPES)]
    if parameters["sslkey"].endswith((".p12", ".pfx")):
        env_file.note("libpq reads no PKCS #12 file: convert sslkey to PEM, and name sslcert too.")
    separator = "?"
    for parameter, value in parameters.items():
        if value:
            value = value.lower() if parameter == "sslmode" and "$" not in value else value
            url += [f"{separator}{parameter}=", *env_file.resolve(value, quote)]
            separator = "&"
    env_file.put("POSTGRES_URL", url)
    env_file.copy("POSTGRES_PASSWORD", database.take("password"))


def _required(database: Options, name: str) -> str:
    if not (value := database.take(name)):
        database.env_file.refuse(
            f"database.{name} is missing", "Debezium needs it too.", "add it to the file"
        )
    return value


def slot(options: Options) -> bool:
    """Returns whether walferry can take over the connector's slot."""
    env_file = options.env_file
    plugin = options.take("plugin.name")
    name = options.take("slot.name") or "debezium"
    copies = options.choice("snapshot.mode", *_COPYING_MODES, *_STREAM_ONLY_MODES)
    if copies in ("always", "when_needed"):
        env_file.ignore(
            "snapshot.mode", "walferry copies again only on `walferry snapshot` or `walferry reset`"
        )
    options.only(
        "slot.drop.on.stop", "false", why="Debezium would drop the slot that walferry is to take over."
    )
    env_file.copy("PUBLICATIONS", options.take("publication.name") or "dbz_publication")
    if plugin.lower() == "pgoutput":
        env_file.copy("SLOT", name)
        comment = "Takes over Debezium's slot where it stopped, without a new copy of the tables."
        if copies in _COPYING_MODES:
            comment += (
                " Remove this line once walferry has taken over, so that tables added later are copied."
            )
        env_file.put("SNAPSHOT", "never", comment)
        return True
    env_file.refuse(
        f"plugin.name={plugin}" if plugin else "plugin.name is not set, which means decoderbufs",
        f"walferry reads pgoutput, so it cannot take over the slot {name}.",
        "move Debezium to plugin.name=pgoutput on a new slot first; or stop Debezium, "
        "run walferry with the printed settings, which make a new slot, and drop the old one",
    )
    env_file.copy("SLOT", f"{name[:54] if '$' not in name else name}_walferry")
    env_file.put("SNAPSHOT", "initial" if copies in _COPYING_MODES else "never")
    return False


def tables(options: Options, *, published: bool) -> list[str]:
    """Returns the patterns of the captured tables. Without a publication, TABLES has walferry make one."""
    schemas = patterns.expressions(options, "schema.include.list", "schema.whitelist")
    names = patterns.expressions(options, "table.include.list", "table.whitelist")
    excluded = patterns.expressions(options, "table.exclude.list", "table.blacklist")
    excluded += map(_in_schema, patterns.expressions(options, "schema.exclude.list", "schema.blacklist"))

    included = [patterns.pattern(each, dots=1) for each in names or map(_in_schema, schemas)]
    left_out = [patterns.pattern(each, dots=1) for each in excluded]
    in_schemas = _in_schema(patterns.either(schemas))
    if schemas and names and not all(_within(in_schemas, each) for each in included):
        left_out.append(patterns.all_but(in_schemas))
    options.env_file.put_list("TABLES", included or ([] if published else ["*"]))
    options.env_file.put_list("EXCLUDE_TABLES", left_out)
    return included or ["*"]


def _in_schema(regex: str) -> str:
    return rf"(?:{regex})\..*" if "|" in regex else rf"{regex}\..*"


def _within(regex: str, pattern: str) -> bool:
    schema = re.match(r"\w+\.", pattern)
    return bool(schema and re.fullmatch(regex, schema[0], re.IGNORECASE))
