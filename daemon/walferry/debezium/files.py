"""Reads each kind of connector and worker file into Kafka Connect's flat option names."""

import json
import re
from pathlib import Path
from typing import Any

import javaproperties
import yaml

from walferry.errors import SetupError

MAX_BYTES = 1_000_000

_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
_SERVER_FORMATS = {
    "json": "org.apache.kafka.connect.json.JsonConverter",
    "avro": "io.confluent.connect.avro.AvroConverter",
    "simplestring": "org.apache.kafka.connect.storage.StringConverter",
    "binary": "io.debezium.converters.BinaryDataConverter",
}
_SERVER_PREFIXES = {
    "debezium.source.": "",
    "debezium.sink.kafka.producer.": "producer.override.",
    "debezium.transforms": "transforms",
    "debezium.predicates": "predicates",
}


def read_connector(path: Path) -> dict[str, str]:
    document = _pick(path, "KafkaConnector")
    if document.get("kind") == "KafkaConnector":
        spec = _section(path, document, "spec")
        name = _section(path, document, "metadata").get("name")
        document = {"name": name, "connector.class": spec.get("class"), **_section(path, spec, "config")}
    elif "config" in document:
        document = {"name": document.get("name"), **_section(path, document, "config")}
    options = _flat(path, document)
    if any(name.startswith("debezium.source.") for name in options):
        options = _from_server(options)
    if "connector.class" not in options:
        raise SetupError(
            f"{path} names no connector.class",
            fix="give one connector's JSON or properties, a Strimzi KafkaConnector, "
            "or Debezium Server's application.properties",
        )
    return {name: _with_variables(name, value) for name, value in options.items()}


def is_comment(name: str) -> bool:
    """JSON has no comments, so people write one, or switch an option off, with a mark before a name."""
    return name.lstrip().startswith(("//", "/*", "#", "_"))


def _with_variables(name: str, value: str) -> str:
    """`${NAME}` is left for envsubst or the like to fill in, except where it names an expression's group."""
    if name.endswith("replacement") or ("password" in name and not _VARIABLE.fullmatch(value)):
        return value
    return _VARIABLE.sub(_as_reference, value)


def _as_reference(variable: re.Match[str]) -> str:
    name, default = variable.groups()
    return f"${{env:{name}:{default}}}" if default else f"${{env:{name}}}"


def read_worker(path: Path) -> dict[str, str]:
    document = _pick(path, "KafkaConnect")
    if document.get("kind") == "KafkaConnect":
        document = _from_strimzi_worker(path, _section(path, document, "spec"))
    options = _flat(path, document)
    if not options.keys() & {"bootstrap.servers", "key.converter", "value.converter"}:
        raise SetupError(
            f"{path} has neither bootstrap.servers nor a converter",
            fix="give --worker the Connect worker's properties, or a Strimzi KafkaConnect",
        )
    return options


def _pick(path: Path, kind: str) -> dict[str, Any]:
    """The file's one document, or among Kubernetes objects the one of this kind."""
    documents = [each for each in _parse(path) if isinstance(each, dict)]
    documents = [item for each in documents for item in _members(each)]
    found = [each for each in documents if each.get("kind", kind) == kind]
    if len(found) != 1:
        raise SetupError(
            f"{path} holds {len(found)} configurations of the kind {kind}",
            fix="give a file with just the one to translate",
        )
    return found[0]


def _members(document: dict[str, Any]) -> list[dict[str, Any]]:
    items = document.get("items")  # what `kubectl get -o yaml` prints
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else [document]


def _parse(path: Path) -> list[Any]:
    text = _text(path)
    try:
        if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[")):
            parsed = json.loads(text, parse_float=str, parse_int=str, parse_constant=str)
            return parsed if isinstance(parsed, list) else [parsed]
        if path.suffix.lower() in (".yaml", ".yml") or re.search(r"^apiVersion:", text, re.MULTILINE):
            # Every scalar stays text: a password such as 0123 or `no` is not a number or a boolean.
            return list(yaml.load_all(text, yaml.BaseLoader))
        return [javaproperties.loads(text)]
    except json.JSONDecodeError as error:
        problem = f"is not JSON: {error}"
    except yaml.YAMLError as error:  # its own text quotes the line, which may hold a password
        mark = getattr(error, "problem_mark", None)
        problem = "is not YAML" + (f": see line {mark.line + 1}, column {mark.column + 1}" if mark else "")
    except javaproperties.InvalidUEscapeError:
        problem = r"has a \u that four hexadecimal digits do not follow"
    except RecursionError:
        problem = "is nested hundreds of levels deep"
    raise SetupError(f"{path} {problem}", fix="correct the file")


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SetupError(f"{path} is larger than {MAX_BYTES:,} bytes", fix="give just the connector")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text", fix="save it as UTF-8") from None


def _section(path: Path, document: dict[str, Any], name: str) -> dict[str, Any]:
    section = document.get(name, {})
    if not isinstance(section, dict):
        raise SetupError(f"{name} in {path} is not a mapping of names to values", fix="correct the file")
    return section


def _flat(path: Path, document: dict[str, Any]) -> dict[str, str]:
    options = {}
    for name, value in document.items():
        if is_comment(name):
            options[name.strip()] = ""
        elif isinstance(value, dict | list):
            raise SetupError(
                f"{name!r} in {path} holds more than one value",
                fix="give one connector, whose options are each a text, a number or a boolean",
            )
        elif value is not None:
            options[name.strip()] = json.dumps(value) if isinstance(value, bool) else value.strip()
    return options


def _from_server(server: dict[str, str]) -> dict[str, str]:
    options = {}
    shared = {}
    for name, text in server.items():
        value = re.sub(r"(?<!\\)\$\{([A-Z][A-Z0-9_]*)(:[^}]*)?\}", r"${env:\1\2}", text)
        value = re.sub(r"[$\\]\$(?=\{)", "$", value)  # how Quarkus escapes ${routedByValue}
        prefix = next((each for each in _SERVER_PREFIXES if name.startswith(each)), None)
        if prefix:
            options[_SERVER_PREFIXES[prefix] + name.removeprefix(prefix)] = value
        elif found := re.fullmatch(r"debezium\.format\.(key|value|header)(\..+)?", name):
            side, option = found.groups("")
            options[f"{side}.converter{option}"] = value if option else _SERVER_FORMATS.get(value, value)
        elif name.startswith("debezium.format."):
            shared[name.removeprefix("debezium.format.")] = value
        else:
            options[name] = value
    for side in ("key", "value"):
        options.setdefault(f"{side}.converter", _SERVER_FORMATS["json"])
        for option, value in shared.items():
            options.setdefault(f"{side}.converter.{option}", value)
    return options


def _from_strimzi_worker(path: Path, spec: dict[str, Any]) -> dict[str, Any]:
    """The properties that Strimzi would write, with Kubernetes secrets as references."""
    options = {"bootstrap.servers": spec.get("bootstrapServers"), **_section(path, spec, "config")}
    login = _section(path, spec, "authentication")
    kind = str(login.get("type", "tls"))
    if "tls" in spec:
        options["security.protocol"] = "SSL"
        trusted = _section(path, spec, "tls").get("trustedCertificates")
        if isinstance(trusted, list) and trusted and isinstance(trusted[0], dict):
            options["ssl.truststore.certificates"] = _secret({"certificate": "ca.crt"} | trusted[0])
    if pair := _section(path, login, "certificateAndKey"):
        options["ssl.keystore.certificate.chain"] = _secret(pair)
        options["ssl.keystore.key"] = _secret(pair, "key")
    if kind != "tls":
        options["security.protocol"] = "SASL_SSL" if "tls" in spec else "SASL_PLAINTEXT"
        options["sasl.mechanism"] = kind.upper()
    if secret := _section(path, login, "passwordSecret"):
        password = _secret(secret, "password")
        options["sasl.jaas.config"] = f'username="{login.get("username")}" password="{password}"'
    return options


def _secret(source: dict[str, Any], field: str = "certificate") -> str:
    return f"${{secrets:{source.get('secretName')}:{source.get(field)}}}"
