"""The requests to a schema registry that speaks Confluent's API, and its errors in an operator's words.

confluent-kafka has a client too. It needs four more packages, ignores Retry-After, and quotes the whole
body of an unexpected answer in its errors, and we would still have to explain each of those here.
"""

import shlex
import ssl
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from walferry.errors import OutageError, SetupError, UnpublishableError, shown
from walferry.fixes import Command, Fix
from walferry.records.formats.store import SchemaType, SubjectSchema
from walferry.settings import RegistrySettings

if TYPE_CHECKING:
    import httpx

_TIMEOUT_SECONDS = 10
_SHORTEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.25, 30  # for one request that meets a rate limit
_OPERATION_NOT_PERMITTED = 42205
_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)


class RegistryClient:
    """Talks to one registry. Each request has a connection of its own, since there are few for each table."""

    def __init__(self, settings: RegistrySettings, sleep: Callable[[float], None] = time.sleep) -> None:
        self._settings, self._sleep = settings, sleep
        self._url = settings.schema_registry_url
        self._loaded: tuple[list[int], ssl.SSLContext] | None = None

    def subjects(self) -> set[str]:
        return set(map(str, self._answer(self._request("GET", "subjects"), list)))

    def versions(self, subject: str, schema_type: SchemaType) -> Iterator[str]:
        """The subject's schemas of this type, newest first. Each is fetched only when it is asked for."""
        path = f"subjects/{quote(subject, safe='')}/versions"
        listing = self._request("GET", path)
        if listing.status_code == HTTPStatus.NOT_FOUND:
            return
        for number in sorted(self._answer(listing, list), reverse=True):
            response = self._request("GET", f"{path}/{number}")
            text = str(self._field(response, "schema"))
            # Some registries leave the type out, and the caller passes over a text that it cannot parse.
            if self._answer(response, dict).get("schemaType", schema_type) == schema_type:
                yield text

    def find(self, schema: SubjectSchema) -> int | None:
        """The schema's id if its subject has it. Changes nothing."""
        response = self._request("POST", f"subjects/{quote(schema.subject, safe='')}", _body(schema))
        if response.status_code in (HTTPStatus.NOT_FOUND, *_REFUSALS):
            return None
        return int(self._field(response, "id"))

    def add(self, schema: SubjectSchema) -> int:
        response = self._request("POST", f"subjects/{quote(schema.subject, safe='')}/versions", _body(schema))
        if response.status_code in _REFUSALS:
            raise self._refusal(schema, response)
        return int(self._field(response, "id"))

    def fetch(self, schema_id: int) -> str | None:
        response = self._request("GET", f"schemas/ids/{schema_id}")
        return None if response.status_code == HTTPStatus.NOT_FOUND else str(self._field(response, "schema"))

    def _refusal(self, schema: SubjectSchema, response: "httpx.Response") -> UnpublishableError:
        subject, answer = quote(schema.subject, safe=""), _json(response)
        if response.status_code == HTTPStatus.CONFLICT:
            why = f"Consumers of subject {schema.subject} might be unable to read its records."
            allow = self._curl(f"config/{subject}", '{"compatibility":"NONE"}')
            fix = Fix("once they are ready for the new schema, allow it with ", Command(allow))
        elif isinstance(answer, dict) and answer.get("error_code") == _OPERATION_NOT_PERMITTED:
            why = f"Subject {schema.subject}, or the whole registry, is in a mode that takes no new schemas."
            allow = self._curl(f"mode/{subject}", '{"mode":"READWRITE"}')
            fix = Fix("let the subject take them, with ", Command(allow))
        else:
            why = f"It does not take this {schema.type.title()} schema under any compatibility rule."
            fix = Fix(
                "leave out a column that it objects to with WALFERRY_EXCLUDE_COLUMNS, or use another format"
            )
        return UnpublishableError(
            f"the schema registry refuses the schema of {schema.owner}: {_reason(response)}",
            why=why,
            fix=fix,
            reason="schema_refused",
        )

    def _curl(self, path: str, body: str) -> str:
        """A command that signs in as we do. The shell fills in a token, and curl asks for a password."""
        settings = self._settings
        options = {
            "--user": settings.schema_registry_username,
            "--cacert": settings.schema_registry_ca_location,
            "--cert": settings.schema_registry_certificate_location,
            "--key": settings.schema_registry_key_location,
        }
        words = ["curl", "-X", "PUT", "-H", f"Content-Type: {_MEDIA_TYPE}", "-d", body]
        words += [word for option in options.items() if option[1] for word in option]
        token = ' -H "Authorization: Bearer $WALFERRY_SCHEMA_REGISTRY_TOKEN"'
        return shlex.join([*words, f"{self._url}/{path}"]) + (token if settings.schema_registry_token else "")

    def _request(self, method: str, path: str, body: dict[str, str] | None = None) -> "httpx.Response":
        response, waited = self._send(method, path, body), 0.0
        while response.status_code == HTTPStatus.TOO_MANY_REQUESTS and waited < _LONGEST_WAIT_SECONDS:
            asked = response.headers.get("Retry-After", "")
            # Without a time from the registry, each wait is as long as all the earlier ones together.
            seconds = max(int(asked) if asked.isdecimal() else waited, _SHORTEST_WAIT_SECONDS)
            seconds = min(seconds, _LONGEST_WAIT_SECONDS - waited)
            self._sleep(seconds)
            response, waited = self._send(method, path, body), waited + seconds
        if response.is_server_error or response.status_code in _BUSY:
            raise OutageError(f"the schema registry at {self._url} is failing: {_reason(response)}")
        if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise SetupError(
                f"the schema registry at {self._url} denies {method} /{path} (HTTP {response.status_code})",
                fix="set WALFERRY_SCHEMA_REGISTRY_USERNAME and WALFERRY_SCHEMA_REGISTRY_PASSWORD, or "
                "WALFERRY_SCHEMA_REGISTRY_TOKEN, for an account that may read and write our subjects",
            )
        return response

    def _send(self, method: str, path: str, body: dict[str, str] | None) -> "httpx.Response":
        import httpx  # slow to import, and most pipelines have no registry

        settings, auth = self._settings, None
        if settings.schema_registry_token or settings.schema_registry_password:
            settings = settings.current()  # its file may have been rotated
        headers = {"Accept": _MEDIA_TYPE, "Content-Type": _MEDIA_TYPE}
        if token := settings.schema_registry_token:
            headers["Authorization"] = f"Bearer {token.get_secret_value().strip()}"
        if settings.schema_registry_username:
            password = settings.schema_registry_password
            auth = settings.schema_registry_username, password.get_secret_value() if password else ""
        try:
            return httpx.request(
                method,
                f"{self._url}/{path}",
                json=body,
                headers=headers,
                auth=auth,
                verify=self._tls(),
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

    def _tls(self) -> ssl.SSLContext:
        """Loading the authorities is slow, so the files are read again only when one has changed."""
        settings = self._settings
        authority = settings.schema_registry_ca_location or None
        certificate = settings.schema_registry_certificate_location
        key = settings.schema_registry_key_location or None
        try:
            stamps = [Path(file).stat().st_ctime_ns for file in (authority, certificate, key) if file]
            if self._loaded and self._loaded[0] == stamps:
                return self._loaded[1]
            context = ssl.create_default_context(cafile=authority)
            # Python 3.13 also refuses an authority without `keyUsage`, as `openssl req -x509` makes it.
            # Earlier versions, libpq and librdkafka accept one. The chain and the host are still checked.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if certificate:
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise SetupError(
                f"the schema registry's TLS files cannot be loaded: {error}",
                fix="point each WALFERRY_SCHEMA_REGISTRY_*_LOCATION at a readable, unencrypted PEM file",
            ) from None
        self._loaded = stamps, context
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


def _body(schema: SubjectSchema) -> dict[str, str]:
    """Avro is the default type, and the oldest registries know no other."""
    return {"schema": schema.text} | ({} if schema.type == "AVRO" else {"schemaType": schema.type})


def _json(response: "httpx.Response") -> object:
    try:
        return response.json()
    except ValueError:
        return None


def _reason(response: "httpx.Response") -> str:
    answer = _json(response)
    message = answer.get("message") if isinstance(answer, dict) else None
    return shown(" ".join(str(message or f"HTTP {response.status_code}").split()))
