"""The settings for Kafka and for the schema registry. A consumer needs no others."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from walferry.errors import SetupError
from walferry.settings.addresses import brokers
from walferry.settings.base import PipelineSettings, SettingsGroup
from walferry.settings.values import Choice, Pairs, items

# The topic settings whose own values are lists.
_LIST_CONFIG = re.compile(r"(cleanup\.policy|(leader|follower)\.replication\.throttled\.replicas)\s*=")


def _brokers(text: str) -> str:
    brokers(items(text))
    return text


def _unless_brokers_default(value: object) -> object:
    """Kafka's own tools write -1 for the broker's setting."""
    return None if str(value) == "-1" else value


def _topic_config(value: object) -> object:
    """Keeps a list such as `compact,delete` together, with or without the brackets of kafka-configs.sh."""
    if not isinstance(value, str):
        return value
    entries: list[str] = []
    for item in items(value):
        if entries and "=" not in item and "." not in item and _LIST_CONFIG.match(entries[-1]):
            entries[-1] += f",{item}"
        else:
            entries.append(item)
    return [re.sub(r"[][]", "", entry) if _LIST_CONFIG.match(entry) else entry for entry in entries]


def _registry_url(url: str) -> str:
    if "@" in url:
        raise ValueError("put the sign-in in WALFERRY_SCHEMA_REGISTRY_USERNAME and _PASSWORD, not in the URL")
    if url and not re.fullmatch(r"https?://[^\s,]+", url.strip(), re.IGNORECASE):
        raise ValueError("give one URL that starts with http:// or https://")
    return url.strip().rstrip("/")


Count = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_unless_brokers_default)]


class KafkaSettings(PipelineSettings):
    """The cluster, how to write to it, and what a new topic is like."""

    kafka_bootstrap_servers: Annotated[str, AfterValidator(_brokers)] = Field(
        description="The brokers, as `host:port,host:port`."
    )
    kafka_msk_region: str = Field(
        "",
        description="The AWS region of an Amazon MSK cluster. Setting it makes walferry sign in through IAM.",
    )
    librdkafka: dict[str, SecretStr] = Field({}, exclude=True)  # every other KAFKA_ name
    delivery: Choice[Literal["exactly-once", "at-least-once"]] = Field(
        "exactly-once",
        description="`exactly-once` writes in Kafka transactions. `at-least-once` is for clusters without "
        "them, and can repeat records after a failure.",
    )
    create_topics: bool = Field(True, description="Whether to create missing topics.")
    topic_partitions: Count = Field(
        None, description="The number of partitions of a new topic; by default the broker's setting."
    )
    topic_replication: Count = Field(
        None, description="The replication factor of a new topic; by default the broker's setting."
    )
    topic_config: Annotated[Pairs[str], BeforeValidator(_topic_config)] = Field(
        (), description="Kafka topic settings for new data topics, as a list of `name=value`."
    )

    @model_validator(mode="before")
    @classmethod
    def _separate_brokers_from_protocol(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Takes the security protocol from the first broker's address, as in `SASL_SSL://host:9092`."""
        try:
            listed, faults = brokers(items(given.get("kafka_bootstrap_servers", "")))
        except ValueError:
            return given  # the field's own validator reports it, beside the other fields' problems
        doubts = [SetupError(f"WALFERRY_KAFKA_BOOTSTRAP_SERVERS is wrong: {each}") for each in faults]
        properties, uses_msk = dict(given.get("librdkafka", {})), bool(given.get("kafka_msk_region"))
        if listed[0].protocol and not uses_msk:
            properties.setdefault("security.protocol", listed[0].protocol)
        protocol = properties.get("security.protocol", "sasl_ssl" if uses_msk else "plaintext").lower()
        fitting = [broker for broker in listed if broker.protocol in (None, protocol)]
        if len(fitting) < len(listed):
            conflict = (
                "a broker in WALFERRY_KAFKA_BOOTSTRAP_SERVERS has another protocol than the first,"
                " or than WALFERRY_KAFKA_SECURITY_PROTOCOL"
            )
            if not fitting:
                raise ValueError(f"{conflict}: write each as host:port")
            doubts.append(SetupError(conflict, fix="list only the addresses of one listener"))
        if "sasl.username" in properties and "sasl" not in protocol:
            doubts.append(
                SetupError(
                    "WALFERRY_KAFKA_SASL_USERNAME is not used, since the protocol has no SASL",
                    fix="set WALFERRY_KAFKA_SECURITY_PROTOCOL=SASL_SSL, or remove the SASL settings",
                )
            )
        return given | {
            "kafka_bootstrap_servers": ",".join(broker.address for broker in fitting),
            "librdkafka": properties,
            "doubts": [*doubts, *given.get("doubts", [])],
        }

    @property
    def transactional(self) -> bool:
        return self.delivery == "exactly-once"

    @property
    def state_topic(self) -> str:
        return f"{self.name}.walferry-state"

    @property
    def requests_topic(self) -> str:
        return f"{self.name}.walferry-requests"

    @property
    def transactional_id(self) -> str:
        return f"{self.name}.walferry"


class RegistrySettings(SettingsGroup):
    """The schema registry, and how to sign in to it."""

    schema_registry_url: Annotated[str, AfterValidator(_registry_url)] = Field(
        "",
        description="The base URL of a schema registry that has Confluent's API. Avro and Protobuf need one.",
    )
    schema_registry_username: str = Field(
        "", description="The user name, or API key, for basic authentication."
    )
    schema_registry_password: SecretStr | None = Field(
        None, description="The password, or API secret, for basic authentication."
    )
    schema_registry_token: SecretStr | None = Field(
        None, description="A bearer token, to use instead of a user name and password."
    )
    schema_registry_ca_location: str = Field(
        "", description="A PEM file of certificate authorities to trust instead of the system's."
    )
    schema_registry_certificate_location: str = Field(
        "", description="A PEM file with walferry's client certificate, for mutual TLS."
    )
    schema_registry_key_location: str = Field(
        "", description="A PEM file with the private key of the client certificate."
    )

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if conflicts := [message for message, found in self._conflicts().items() if found]:
            raise ValueError("; ".join(conflicts))
        return self

    def _conflicts(self) -> dict[str, object]:
        """The message for each combination of settings that cannot work, and whether it is present."""
        return {
            "set WALFERRY_SCHEMA_REGISTRY_USERNAME or WALFERRY_SCHEMA_REGISTRY_TOKEN, not both": (
                self.schema_registry_username and self.schema_registry_token
            ),
            "the registry's password needs a user: set WALFERRY_SCHEMA_REGISTRY_USERNAME": (
                self.schema_registry_password and not self.schema_registry_username
            ),
            "the registry's key needs a certificate: set WALFERRY_SCHEMA_REGISTRY_CERTIFICATE_LOCATION": (
                self.schema_registry_key_location and not self.schema_registry_certificate_location
            ),
        }


class ConsumerSettings(RegistrySettings, KafkaSettings):
    """What a program needs to read a pipeline's topics."""
