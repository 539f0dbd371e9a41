"""Servers that demand TLS, a client certificate and a SCRAM password all at once, and check rights."""

import secrets
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from tests.support.kafka import Kafka
from tests.support.ports import free_port
from tests.support.postgres import Postgres, give_to_server, postgres_bin
from tests.support.waiting import wait_until

# The tests' own connections stay simple.
PG_HBA = """\
host    all postgres 127.0.0.1/32 trust
hostssl all all      127.0.0.1/32 scram-sha-256 clientcert=verify-full
"""


class Identity(NamedTuple):
    certificate: Path
    key: Path


class Authority:
    """A certificate authority in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.certificate, self._key = self._request(
            "authority", "-addext", "basicConstraints=critical,CA:true", "-addext", "keyUsage=keyCertSign"
        )

    def issue(self, name: str) -> Identity:
        """For a client of this name, or for a server at 127.0.0.1."""
        signer = ["-CA", self.certificate, "-CAkey", self._key]
        return self._request(name, *signer, "-addext", "subjectAltName=IP:127.0.0.1")

    def _request(self, name: str, *options: str | Path) -> Identity:
        identity = Identity(self._folder / f"{name}.crt", self._folder / f"{name}.key")
        request = ["req", "-x509", "-config", "/dev/null", "-days", "2", "-subj", f"/CN={name}"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", identity.key]
        command = [postgres_bin() / "openssl", *request, *key, "-out", identity.certificate, *options]
        subprocess.run(command, check=True, capture_output=True)
        return identity


def secured_postgres(authority: Authority) -> Postgres:
    """A server that is not yet started."""
    server = Postgres(settings={"ssl": "on", "password_encryption": "scram-sha-256"})
    identity = authority.issue("postgres-server")
    files = {"ssl_ca_file": authority.certificate, "ssl_cert_file": identity.certificate}
    for setting, file in {**files, "ssl_key_file": identity.key}.items():
        server.settings[setting] = Path(shutil.copy(file, server.folder))
        give_to_server(server.settings[setting])
    (server.data_dir / "pg_hba.conf").write_text(PG_HBA)
    return server


class SecuredKafka(Kafka):
    """One broker. `bootstrap` is plain and has every right; `secured_bootstrap` is guarded."""

    def __init__(self, authority: Authority) -> None:
        port = free_port()
        self.secured_bootstrap = f"127.0.0.1:{port}"
        identity = authority.issue("kafka-server")
        keystore = identity.key.with_suffix(".pem")
        keystore.write_text(identity.key.read_text() + identity.certificate.read_text())
        listeners = "PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}"
        login = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        protocols = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL"
        super().__init__(
            properties={
                "listeners": f"{listeners},SASL_SSL://127.0.0.1:{port}",
                "listener.security.protocol.map": protocols,
                "listener.name.sasl_ssl.ssl.client.auth": "required",
                "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": login,
                "sasl.enabled.mechanisms": "SCRAM-SHA-512",
                "ssl.keystore.type": "PEM",
                "ssl.keystore.location": keystore,
                "ssl.truststore.type": "PEM",
                "ssl.truststore.location": authority.certificate,
                "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
                "super.users": "User:ANONYMOUS",
                "auto.create.topics.enable": "false",
            }
        )

    def set_password(self, user: str, password: str) -> None:
        mechanism = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
        change = UserScramCredentialUpsertion(user, mechanism, password.encode(), secrets.token_bytes(16))
        self.admin.alter_user_scram_credentials([change])[user].result()
        # The broker applies the controller's changes in order, so a later one shows that it has this one.
        self.create_topic(f"after-password-{secrets.token_hex(4)}")

    def grant_only(self, user: str, acls: Iterable[AclBinding]) -> None:
        """Replace the user's rights."""
        wanted = set(acls)
        anything = (ResourceType.ANY, None, ResourcePatternType.ANY)
        users = AclBindingFilter(*anything, f"User:{user}", None, AclOperation.ANY, AclPermissionType.ANY)
        self.admin.delete_acls([users])[users].result()
        for creation in self.admin.create_acls(list(wanted)).values() if wanted else ():
            creation.result()
        wait_until(lambda: set(self.admin.describe_acls(users).result()) == wanted, "the ACLs to apply")
