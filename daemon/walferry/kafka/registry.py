"""The client of a schema registry that speaks Confluent's API."""

import ssl
from functools import cached_property
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from walferry.errors import OutageError, SetupError, UnpublishableError, shown
from walferry.settings.records import RecordSettings

if TYPE_CHECKING:
    import httpx

_TIMEOUT_SECONDS = 10
_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)


class Registry:
    """Each request has a connection of its own, since there are only a few for each table."""

    def __init__(self, settings: RecordSettings) -> None:
        self._settings = settings
        self._url = settings.schema_registry_url

    def check(self) -> None:
        """Raises unless the registry answers and accepts our sign-in."""
        self._answer(self._request("GET", "subjects"), list)

    def register(self, subject: str, schema: str, owner: str) -> int:
        # Looking first keeps the ids that are in use, and needs no right to write.
        found = self.find(subject, schema)
        if found is not None:
            return found
        response = self._request("POST", f"subjects/{quote(subject, safe='')}/versions", schema)
        if response.status_code in _REFUSALS:
            raise UnpublishableError(
                f"the schema registry refuses the schema of {owner}: {_reason(response)}",
                why=f"Consumers of subject {subject} might be unable to read its records.",
                fix='once they are ready, allow it: PUT {"compatibility": "NONE"} '
                f"to {self._url}/config/{subject}",
                reason="schema_refused",
            )
        return int(self._field(response, "id"))

    def find(self, subject: str, schema: str) -> int | None:
        response = self._request("POST", f"subjects/{quote(subject, safe='')}", schema)
        if response.status_code in (HTTPStatus.NOT_FOUND, *_REFUSALS):
            return None
        return int(self._field(response, "id"))

    def fetch(self, schema_id: int) -> str | None:
        response = self._request("GET", f"schemas/ids/{schema_id}")
        return None if response.status_code == HTTPStatus.NOT_FOUND else str(self._field(response, "schema"))

    def _request(self, method: str, path: str, schema: str | None = None) -> "httpx.Response":
        import httpx  # slow to import, and most pipelines have no registry

        settings = self._settings
        headers = {"Accept": _MEDIA_TYPE, "Content-Type": _MEDIA_TYPE}
        if settings.schema_registry_token:
            headers["Authorization"] = f"Bearer {settings.schema_registry_token.get_secret_value().strip()}"
        password = (
            settings.schema_registry_password.get_secret_value() if settings.schema_registry_password else ""
        )
        try:
            response = httpx.request(
                method,
                f"{self._url}/{path}",
                json=None if schema is None else {"schema": schema},
                headers=headers,
                auth=(settings.schema_registry_username, password)
                if settings.schema_registry_username
                else None,
                verify=self._tls,
                timeout=_TIMEOUT_SECONDS,
            )
        except (httpx.InvalidURL, httpx.LocalProtocolError):  # the latter would quote the token
            raise SetupError(
                "no request can be made from the schema registry's settings",
                fix="correct WALFERRY_SCHEMA_REGISTRY_URL, or WALFERRY_SCHEMA_REGISTRY_TOKEN",
            ) from None
        except httpx.TransportError as error:
            if "CERTIFICATE" in str(error):
                raise SetupError(
                    f"TLS with the schema registry at {self._url} fails: {error}",
                    fix="set WALFERRY_SCHEMA_REGISTRY_CA_LOCATION to its authority's certificate, and "
                    "WALFERRY_SCHEMA_REGISTRY_CERTIFICATE_LOCATION to ours if it asks for one",
                ) from None
            raise OutageError(f"the schema registry at {self._url} does not answer: {error}") from None
        if response.is_server_error or response.status_code in _BUSY:
            raise OutageError(f"the schema registry at {self._url} is failing: {_reason(response)}")
        if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise SetupError(
                f"the schema registry at {self._url} denies {method} /{path} (HTTP {response.status_code})",
                fix="set WALFERRY_SCHEMA_REGISTRY_USERNAME and WALFERRY_SCHEMA_REGISTRY_PASSWORD, or "
                "WALFERRY_SCHEMA_REGISTRY_TOKEN, for an account that may read and write our subjects",
            )
        return response

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        settings = self._settings
        try:
            context = ssl.create_default_context(cafile=settings.schema_registry_ca_location or None)
            if certificate := settings.schema_registry_certificate_location:
                context.load_cert_chain(
                    certificate, settings.schema_registry_key_location or None, password=""
                )
        except OSError as error:
            raise SetupError(
                f"the schema registry's TLS files cannot be loaded: {error}",
                fix="point each WALFERRY_SCHEMA_REGISTRY_*_LOCATION at a readable, unencrypted PEM file",
            ) from None
        return context

    def _field(self, response: "httpx.Response", name: str) -> Any:
        answer = self._answer(response, dict)
        if name not in answer:
            raise self._no_registry(response)
        return answer[name]

    def _answer(self, response: "httpx.Response", kind: type) -> Any:
        answer = _json(response)
        if not (response.is_success and isinstance(answer, kind)):
            raise self._no_registry(response)
        return answer

    def _no_registry(self, response: "httpx.Response") -> SetupError:
        return SetupError(
            f"{self._url} does not answer as a schema registry would (HTTP {response.status_code})",
            fix="set WALFERRY_SCHEMA_REGISTRY_URL to where Confluent's API starts; "
            "Apicurio's is under /apis/ccompat/",
        )


def _json(response: "httpx.Response") -> object:
    try:
        return response.json()
    except ValueError:
        return None


def _reason(response: "httpx.Response") -> str:
    answer = _json(response)
    message = answer.get("message") if isinstance(answer, dict) else None
    return shown(" ".join(str(message or f"HTTP {response.status_code}").split()))
