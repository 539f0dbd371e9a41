"""How commands reach the daemon: through a topic, so that Kafka's ACLs guard them."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from walferry.kafka.clients import Clients
from walferry.kafka.sending import send_now


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid")

    action: Literal["copy", "cancel", "repair", "relocate", "pause", "discard", "resume"]
    tables: list[str]
    """Each as `schema.table`."""
    where: str | None = None


def send_request(clients: Clients, request: Request) -> int:
    """Gives its offset. The checkpoint says when the daemon has passed it."""
    return send_now(clients, clients.settings.requests_topic, [(None, request.model_dump_json().encode())])
