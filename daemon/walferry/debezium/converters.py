"""Translates Connect's converters to formats, and their schema registry."""

import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from walferry.debezium.kafka import trust_store
from walferry.debezium.options import REFERENCE, Options

_JSON = "org.apache.kafka.connect.json.JsonConverter"
_AVRO = "io.confluent.connect.avro.AvroConverter"
_APICURIO = "io.apicurio.registry.utils.converter.AvroConverter"
_PLAIN_KEYS = {"StringConverter": "string", "IntegerConverter": "integer", "LongConverter": "long"}
_RAW = ("StringConverter", "ByteArrayConverter", "BinaryDataConverter", "ByteBufferConverter")
_AVRO_DEFAULTS = {
    "auto.register.schemas": "true",
    "use.latest.version": "false",
    "connect.meta.data": "true",
    "enhanced.avro.schema.support": "false",
    "key.subject.name.strategy": "io.confluent.kafka.serializers.subject.topicnamestrategy",
    "value.subject.name.strategy": "io.confluent.kafka.serializers.subject.topicnamestrategy",
}


@dataclass(frozen=True)
class Formats:
    """The formats of keys and values. `raw` is unwrapped text or bytes, which only an outbox can use."""

    key: str
    value: str


def formats(connector: Options, worker: Options) -> Formats:
    found = Formats(*(_side(f"{side}.converter", connector, worker) for side in ("key", "value")))
    headers = connector if "header.converter" in connector.names() else worker
    headers.only(
        "header.converter",
        "org.apache.kafka.connect.storage.simpleheaderconverter",
        why="walferry writes headers as Connect's default header converter does.",
    )
    return found


def _side(name: str, connector: Options, worker: Options) -> str:
    if converter := connector.take(name):
        options = connector.under(f"{name}.")
    elif converter := worker.take(name):
        options = worker.under(f"{name}.")
        connector.under(f"{name}.").ignore_rest("Connect ignores it too unless the connector names the class")
    else:
        options = connector.under(f"{name}.")
        found = _json(options)
        connector.env_file.note(
            f"Assumed: the worker's {name} is JsonConverter, with schemas.enable="
            f"{'false' if found == 'json' else 'true'}. Give --worker to be sure."
        )
        return found

    if converter in (_JSON, "JsonConverter"):
        return _json(options)
    if converter in (_AVRO, "AvroConverter"):
        _registry(options)
        return "avro"
    if converter == _APICURIO:
        _apicurio(options)
        return "avro"
    stock = re.sub(r"^org\.apache\.kafka\.connect\.(storage|converters)\.", "", converter)
    if name == "key.converter" and stock in _PLAIN_KEYS:
        options.only("converter.encoding", "utf-8", "utf8", why="walferry writes text as UTF-8.")
        options.ignore_rest("it does not change what this converter writes")
        return _PLAIN_KEYS[stock]
    if converter.endswith(_RAW):
        options.ignore_rest("outbox events are written as they are")
        return "raw"
    connector.env_file.refuse(
        f"{name}={converter}",
        "walferry writes what JsonConverter and the AvroConverters of Confluent and Apicurio write.",
    )
    options.ignore_rest("it belongs to a converter that was not translated")
    return "json"


def _json(options: Options) -> str:
    options.choice("decimal.format", "base64")
    options.ignore("replace.null.with.default", "walferry always publishes a NULL as null")
    schemas = options.flag("schemas.enable", default=True)
    options.ignore_rest("it does not change what JsonConverter writes")
    return "json-with-schema" if schemas else "json"


def _registry(options: Options) -> None:
    env_file = options.env_file
    url, *others = options.items("schema.registry.url") or [""]
    if not url:
        missing = f"{options.prefix}schema.registry.url is missing"
        env_file.refuse(missing, "Avro needs a registry.", "add it to the file")
    if others:
        env_file.note("walferry uses one registry URL: the first was kept.")
    login = options.take("basic.auth.user.info", "schema.registry.basic.auth.user.info")
    if "@" in url and not REFERENCE.search(url):
        parts = urlsplit(url)
        in_url, _, host = parts.netloc.rpartition("@")
        login = login or unquote(in_url)
        url = parts._replace(netloc=host).geturl()
    env_file.copy("SCHEMA_REGISTRY_URL", url)

    # The colon between the two is the first one that is not inside a reference.
    colon = REFERENCE.sub(lambda found: "_" * len(found[0]), login).find(":")
    if colon >= 0:
        env_file.copy("SCHEMA_REGISTRY_USERNAME", login[:colon])
        env_file.copy("SCHEMA_REGISTRY_PASSWORD", login[colon + 1 :])
    elif REFERENCE.fullmatch(login):
        env_file.note(
            f"Add WALFERRY_SCHEMA_REGISTRY_USERNAME and WALFERRY_SCHEMA_REGISTRY_PASSWORD from {login}."
        )
    elif login:
        options.refuse("basic.auth.user.info", "It has no colon.", "write it as user:password")
    options.choice("basic.auth.credentials.source", "url", "user_info")
    options.choice("bearer.auth.credentials.source", "static_token")
    env_file.copy("SCHEMA_REGISTRY_TOKEN", options.take("bearer.auth.token"))

    trust_store(options.under("schema.registry.ssl.truststore."), "SCHEMA_REGISTRY_CA_LOCATION")
    if store := options.take("schema.registry.ssl.keystore.location"):
        env_file.note(
            f"Convert {store} to PEM, and add WALFERRY_SCHEMA_REGISTRY_CERTIFICATE_LOCATION "
            "and WALFERRY_SCHEMA_REGISTRY_KEY_LOCATION."
        )
    options.under("schema.registry.ssl.").ignore_rest("walferry reads PEM files")
    for name, default in _AVRO_DEFAULTS.items():
        options.only(name, default, why="walferry registers its own schemas, under the topic's name.")
    for name in ("schemas.enable", "schemas.cache.config", "max.schemas.per.subject"):
        options.ignore(name, "it does not change what AvroConverter writes")


def _apicurio(converter: Options) -> None:
    """Translates Apicurio's converter, using its registry's Confluent-compatible API.

    In that API, a schema's id is what Apicurio calls the content id.
    """
    env_file, options = converter.env_file, converter.under("apicurio.registry.")
    url = options.take("url")
    base, version = re.sub(r"/(apis/registry/v\d|api)/?$", "", url), url.rstrip("/")[-2:]
    as_confluent, id_handler = options.flag("as-confluent"), options.take("id-handler")
    has_short_ids = as_confluent or id_handler.endswith("4ByteIdHandler")
    use_id = options.take("use-id") or converter.take("apicurio.use-id")
    in_headers = options.flag("headers.enabled", default=version == "v2")
    by_content = use_id.lower() == "contentid" or (version == "v3" and not use_id)
    if in_headers or not by_content or not (has_short_ids or version == "v3"):
        env_file.refuse(
            f"{converter.prefix.removesuffix('.')}={_APICURIO}",
            "As it is set up, it does not write Confluent's wire format, the only one that walferry has.",
            "move Debezium and its readers to as-confluent=true, headers.enabled=false and use-id=contentId",
        )
    if not url:
        env_file.refuse(f"{options.prefix}url is missing", "Avro needs a registry.", "add it to the file")
    elif base == url:
        options.refuse("url", "It does not end in /apis/registry/v2 or /apis/registry/v3.", "write it out")
    else:
        env_file.copy("SCHEMA_REGISTRY_URL", f"{base}/apis/ccompat/v7")
    for part, setting in (("username", "SCHEMA_REGISTRY_USERNAME"), ("password", "SCHEMA_REGISTRY_PASSWORD")):
        env_file.copy(setting, options.take(f"auth.{part}") or converter.take(f"apicurio.auth.{part}"))
    for name in converter.names():
        if ".auth." in name:
            converter.refuse(name, "walferry signs in to a registry with a password or a fixed token.")
        elif re.search(r"strategy|artifact\.", name):
            converter.only(
                name,
                "default",
                "io.apicurio.registry.serde.strategy.topicidstrategy",
                why="walferry registers its own schemas, under the topic's name.",
            )
    trust_store(options.under("request.ssl.truststore."), "SCHEMA_REGISTRY_CA_LOCATION")
    converter.ignore_rest("walferry registers its own schemas, through Confluent's API")
