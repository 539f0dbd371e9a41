"""Translates the Java producer's connection and security to librdkafka's, and how topics are made."""

import re
from pathlib import PurePosixPath

from walferry.debezium.options import REFERENCE, EnvFile, Options

_SAME_MEANING = {
    "security.protocol": "SECURITY_PROTOCOL",
    "ssl.truststore.certificates": "SSL_CA_PEM",
    "ssl.keystore.certificate.chain": "SSL_CERTIFICATE_PEM",
    "ssl.keystore.key": "SSL_KEY_PEM",
    "ssl.key.password": "SSL_KEY_PASSWORD",
    "sasl.oauthbearer.token.endpoint.url": "SASL_OAUTHBEARER_TOKEN_ENDPOINT_URL",
}
_JAAS_OPTIONS = {
    "username": "SASL_USERNAME",
    "password": "SASL_PASSWORD",
    "clientId": "SASL_OAUTHBEARER_CLIENT_ID",
    "clientSecret": "SASL_OAUTHBEARER_CLIENT_SECRET",
    "scope": "SASL_OAUTHBEARER_SCOPE",
}
_JAAS_OPTION = re.compile(r"""(\w+)\s*=\s*(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s;]+))""")


def producer(connector: Options, worker: Options) -> None:
    """A connector's overrides outrank the worker's producer options, which outrank the worker's own."""
    env_file = connector.env_file
    values = {}
    for name in worker.names():
        if name.startswith(("bootstrap.servers", "security.", "sasl.", "ssl.")):
            values[f"producer.{name}"] = worker.take(name)
    for source in (worker.under("producer."), connector.under("producer.override.")):
        values |= {f"producer.{name}": source.take(name) for name in source.names()}
    options = Options(env_file, values, "producer.")

    servers = options.take("bootstrap.servers")
    env_file.copy("KAFKA_BOOTSTRAP_SERVERS", servers)
    if not servers:
        env_file.note("Add WALFERRY_KAFKA_BOOTSTRAP_SERVERS and Kafka's security settings, or give --worker.")
    for name, setting in _SAME_MEANING.items():
        env_file.copy(f"KAFKA_{setting}", options.take(name))
    _sign_in(options, servers)
    _stores(options)
    options.only("partitioner.class", why="walferry partitions as Kafka's default partitioner does.")
    options.only("partitioner.ignore.keys", "false", why="walferry partitions by key.")
    options.only("interceptor.classes", why="An interceptor is Java code that may change records.")
    options.ignore_rest("walferry tunes its own Kafka client")


def _sign_in(options: Options, servers: str) -> None:
    env_file = options.env_file
    mechanism = options.choice(
        "sasl.mechanism", "", "plain", "scram-sha-256", "scram-sha-512", "oauthbearer", "aws_msk_iam"
    )
    jaas = options.take("sasl.jaas.config")
    handlers = [options.take(f"sasl.{kind}.callback.handler.class") for kind in ("client", "login")]
    if mechanism == "aws_msk_iam" or any(".msk.auth.iam." in handler for handler in handlers):
        region = re.search(r"\.([a-z]+(?:-[a-z]+)+-\d+)\.amazonaws\.", servers)
        env_file.copy("KAFKA_MSK_REGION", region[1] if region else "${env:AWS_REGION}")
        env_file.note(
            "Install walferry[msk]. It signs in with AWS's default credentials, not the JAAS options."
        )
        return
    if any(handler and not handler.startswith("org.apache.kafka.") for handler in handlers):
        options.refuse("sasl.*.callback.handler.class", "It is Java code that signs in to Kafka.")
    env_file.copy("KAFKA_SASL_MECHANISM", mechanism.upper())
    if mechanism == "oauthbearer":
        env_file.put("KAFKA_SASL_OAUTHBEARER_METHOD", "oidc")
    if REFERENCE.fullmatch(jaas):
        env_file.note(f"Add WALFERRY_KAFKA_SASL_USERNAME and WALFERRY_KAFKA_SASL_PASSWORD from {jaas}.")
    for name, *spellings in _JAAS_OPTION.findall(jaas):
        if name in _JAAS_OPTIONS:
            env_file.copy(f"KAFKA_{_JAAS_OPTIONS[name]}", re.sub(r"\\(.)", r"\1", "".join(spellings)))
        else:
            options.refuse(
                "sasl.jaas.config",
                f"It has options other than {', '.join(_JAAS_OPTIONS)}.",
                "remove them from a copy of the file, and add librdkafka's as WALFERRY_KAFKA_ settings",
            )
            return


def _stores(options: Options) -> None:
    env_file = options.env_file
    if "ssl.endpoint.identification.algorithm" in options.names():
        algorithm = options.take("ssl.endpoint.identification.algorithm")
        env_file.put("KAFKA_SSL_ENDPOINT_IDENTIFICATION_ALGORITHM", algorithm.lower() or "none")
    trust_store(options.under("ssl.truststore."), "KAFKA_SSL_CA_LOCATION")

    keys = options.under("ssl.keystore.")
    if not (location := keys.take("location")):
        return
    kind = keys.take("type").upper()
    if kind == "PEM":
        env_file.copy("KAFKA_SSL_CERTIFICATE_LOCATION", location)
        env_file.copy("KAFKA_SSL_KEY_LOCATION", location)
        return
    if kind != "PKCS12" and not location.endswith((".p12", ".pfx")):
        location = _converted(
            env_file,
            location,
            ".p12",
            "-importkeystore -deststoretype PKCS12 -srckeystore {} -destkeystore {}",
        )
    env_file.copy("KAFKA_SSL_KEYSTORE_LOCATION", location)
    env_file.copy("KAFKA_SSL_KEYSTORE_PASSWORD", keys.take("password"))


def trust_store(store: Options, setting: str) -> None:
    if location := store.take("location"):
        if store.take("type").upper() != "PEM":
            location = _converted(store.env_file, location, ".pem", "-list -rfc -keystore {} > {}")
        store.env_file.copy(setting, location)
        store.ignore("password", "a PEM file of authorities needs no password")


def _converted(env_file: EnvFile, location: str, suffix: str, arguments: str) -> str:
    converted = (
        location + suffix
        if "$" in location
        else location.removesuffix(PurePosixPath(location).suffix) + suffix
    )
    env_file.note(f"Convert Java's store: keytool {arguments.format(location, converted)}")
    return converted


def new_topics(options: Options) -> None:
    env_file = options.env_file
    default = options.under("topic.creation.default.")
    for name, setting in (("partitions", "TOPIC_PARTITIONS"), ("replication.factor", "TOPIC_REPLICATION")):
        if (value := default.take(name)) == "-1":
            env_file.ignore(default.prefix + name, "walferry does the same")
        else:
            env_file.copy(setting, value)
    env_file.put_list("TOPIC_CONFIG", [f"{name}={default.take(name)}" for name in default.names()])
    options.under("topic.creation.").ignore_rest(
        "existing topics stay as they are, and walferry makes every new one alike"
    )
