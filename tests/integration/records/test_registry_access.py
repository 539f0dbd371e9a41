"""The registry client's sign-in, TLS and errors, against a guarded HTTPS server that knows one schema."""

import base64
import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.postgres import postgres_bin
from tests.support.secured import Authority
from walferry.errors import OutageError, SetupError
from walferry.kafka.registry_client import RegistryClient
from walferry.settings import RegistrySettings, load
from walferry.settings.records import RecordSettings

ACCEPTED = {"Bearer secret-token", f"Basic {base64.b64encode(b'us er:secret:@/').decode()}"}
PASSWORD = {"username": "us er", "password": "secret:@/"}


class Guarded(BaseHTTPRequestHandler):
    def do_GET(self):
        answers = {
            "/api/subjects": (200, "[]"),
            "/api/schemas/ids/1": (200, json.dumps({"schema": '"int"'})),
            "/busy/subjects": (503, "{}"),
            "/site/subjects": (200, "<html>"),
        }
        signed_in = self.headers["Authorization"] in ACCEPTED
        status, body = answers.get(self.path, (404, "{}")) if signed_in else (401, "{}")
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("certificates"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(*authority.issue("registry"))
    ours = authority.issue("walferry")
    files = {
        "ca_location": authority.certificate,
        "certificate_location": ours.certificate,
        "key_location": ours.key,
    }

    def make(path="api", **settings):
        given = {"url": f"https://127.0.0.1:{server.server_port}/{path}/"} | files | settings
        return RegistryClient(
            RecordSettings(**{f"schema_registry_{name}": str(value) for name, value in given.items()})
        )

    with HTTPServer(("127.0.0.1", 0), Guarded) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        make.url, make.files = f"https://127.0.0.1:{server.server_port}/api", files
        yield make
        server.shutdown()


@pytest.mark.parametrize("sign_in", [PASSWORD, {"token": "secret-token\n"}])
def test_a_password_or_a_token_signs_in_over_mutual_tls(client, sign_in):
    registry = client(**sign_in)
    assert registry.subjects() == set()
    assert (registry.fetch(1), registry.fetch(2)) == ('"int"', None)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"password": "secret-but-wrong"}, "SCHEMA_REGISTRY_PASSWORD"),
        ({"ca_location": ""}, "SCHEMA_REGISTRY_CA_LOCATION"),
        ({"key_location": "/no/such/file"}, "readable"),
        ({"path": "site"}, "where Confluent's API starts"),
        ({"path": "elsewhere"}, "where Confluent's API starts"),
    ],
)
def test_a_wrong_setting_is_named_without_its_secret(client, settings, fix):
    with pytest.raises(SetupError, match=fix) as caught:
        client(**PASSWORD | settings).subjects()
    assert "secret" not in str(caught.value)


def test_a_failing_registry_is_an_outage(client):
    with pytest.raises(OutageError, match="503"):
        client("busy", **PASSWORD).subjects()


def from_variables(client, **given):
    given = {"url": client.url} | client.files | given
    variables = {f"WALFERRY_SCHEMA_REGISTRY_{name.upper()}": str(value) for name, value in given.items()}
    return RegistryClient(load(variables, RegistrySettings))


@pytest.mark.parametrize(
    ("secret", "valid", "others"),
    [("token", "secret-token", {}), ("password", PASSWORD["password"], {"username": PASSWORD["username"]})],
)
def test_a_rotated_secret_is_sent_with_the_next_request(client, tmp_path, secret, valid, others):
    (file := tmp_path / secret).write_text("expired")
    registry = from_variables(client, **{f"{secret}_file": file}, **others)
    with pytest.raises(SetupError, match="401"):
        registry.subjects()
    file.write_text(valid)
    assert registry.subjects() == set()


def test_a_rotated_certificate_file_is_read_again(client, tmp_path):
    file = Authority(tmp_path).certificate
    registry = from_variables(client, token="secret-token", ca_location=file)
    with pytest.raises(SetupError, match="CA_LOCATION"):
        registry.subjects()
    file.write_bytes(client.files["ca_location"].read_bytes())
    assert registry.subjects() == set()


def test_an_authority_without_key_usage_is_trusted_by_a_strict_python(client, tmp_path, monkeypatch):
    def as_in_python_3_13(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    create, plain = ssl.create_default_context, tmp_path / "plain.crt"
    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    request = ["req", "-x509", "-config", "/dev/null", "-subj", "/CN=authority", "-out", plain]
    key = ["-key", client.files["ca_location"].with_suffix(".key")]
    extension = ["-addext", "basicConstraints=critical,CA:true"]
    subprocess.run([postgres_bin() / "openssl", *request, *key, *extension], check=True)
    assert client(ca_location=plain, **PASSWORD).subjects() == set()
