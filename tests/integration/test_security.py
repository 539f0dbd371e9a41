"""Servers that demand TLS, client certificates, SCRAM and rights, and the secrets that open them."""

import argparse
import base64
import secrets
import shlex
from urllib.parse import parse_qs, urlsplit

import pytest
from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    NewPartitions,
    ResourcePatternType,
    ResourceType,
)
from psycopg.conninfo import make_conninfo
from psycopg.sql import SQL, Identifier

from tests.support.daemon import Pipeline
from tests.support.pauses import insert_large, set_limit
from tests.support.ports import free_port
from tests.support.secured import Authority, SecuredKafka, secured_postgres
from tests.support.waiting import wait_until
from walferry.kafka.clients import Clients
from walferry.settings import load
from walferry.watchdog import Watchdog

OPERATIONS = {operation.name.replace("_", ""): operation for operation in AclOperation}


class LockedDown(Pipeline):
    """A pipeline with a role, a Kafka user and a certificate of its own, that may create nothing."""

    def __init__(self, db, kafka, authority):
        super().__init__(db, kafka, create_topics=False, log_level="debug")
        self.secrets = []
        self.command_output = ""
        identity = authority.issue(self.name)
        self.conninfo = make_conninfo(
            db.url,
            user=self.name,
            sslmode="verify-full",
            sslrootcert=authority.certificate,
            sslcert=identity.certificate,
            sslkey=identity.key,
        )
        self.configure(
            postgres_url=self.conninfo,
            postgres_password_file=self.folder / "postgres-password",
            kafka_bootstrap_servers=kafka.secured_bootstrap,
            kafka_security_protocol="SASL_SSL",
            kafka_sasl_mechanism="SCRAM-SHA-512",
            kafka_sasl_username=self.name,
            kafka_sasl_password_file=self.folder / "kafka-password",
            kafka_ssl_ca_location=authority.certificate,
            kafka_ssl_certificate_location=identity.certificate,
            kafka_ssl_key_pem_file=identity.key,
        )
        self.secrets.append(identity.key.read_text().splitlines()[1])
        db.execute(f"""
            CREATE TABLE t (id int PRIMARY KEY, v text);
            INSERT INTO t VALUES (1, '{self.new_secret()}');
            CREATE PUBLICATION {self.name} FOR TABLE t;
            CREATE ROLE {self.name} LOGIN REPLICATION;
            GRANT SELECT ON t TO {self.name};
        """)
        self.change_passwords()

    def new_secret(self):
        self.secrets.append(secrets.token_hex(12))
        return self.secrets[-1]

    def change_passwords(self):
        for_postgres, for_kafka = (f"{self.new_secret()} '@:/%" for _ in range(2))
        self.kafka.set_password(self.name, for_kafka)
        self.settings["KAFKA_SASL_PASSWORD_FILE"].write_text(f"{for_kafka}\r\n")
        self.db.execute(SQL("ALTER ROLE {} PASSWORD {}").format(Identifier(self.name), for_postgres))
        self.settings["POSTGRES_PASSWORD_FILE"].write_text(f"{for_postgres}\n")

    def command(self, *arguments, **settings):
        done = super().command(*arguments, **settings)
        self.command_output += done.stdout + done.stderr
        return done

    def refusal(self, command, **settings):
        """What a command says as it exits with the code for set-up."""
        if command == "run":
            daemon = self.launch(**settings)
            assert daemon.wait_exit() == 2
            return daemon.output
        done = self.command(command, **settings)
        assert done.returncode == 2, done.stdout + done.stderr
        return done.stdout + done.stderr

    def provision(self):
        """Make the topics and grant the ACLs that doctor lists, and nothing else."""
        listing = self.refusal("doctor")
        for made in listed_commands(listing, "kafka-topics.sh"):
            self.kafka.create_topic(
                made.topic, made.partitions, dict(pair.split("=") for pair in made.config)
            )
        self.acls = [
            AclBinding(
                ResourceType.TOPIC if grant.topic else ResourceType.TRANSACTIONAL_ID,
                grant.topic or grant.transactional_id,
                ResourcePatternType.LITERAL,
                f"User:{self.name}",
                "*",
                OPERATIONS[operation.upper()],
                AclPermissionType.ALLOW,
            )
            for grant in listed_commands(listing, "kafka-acls.sh")
            for operation in grant.operation
        ]
        self.kafka.grant_only(self.name, self.acls)

    def revoke(self, resource, operation):
        others = [acl for acl in self.acls if (acl.name, acl.operation) != (resource, operation)]
        assert len(others) == len(self.acls) - 1
        self.kafka.grant_only(self.name, others)

    def assert_kept_its_secrets(self):
        said = self.command_output + "".join(daemon.output for daemon in self.daemons)
        for daemon in self.daemons:
            if daemon.running:
                said += "".join(daemon.get(path).text for path in ("/status", "/readyz", "/metrics"))
        assert said
        assert [secret for secret in self.secrets if secret in said] == []


def listed_commands(listing, program):
    """The arguments of each such line. One that these options do not cover fails the test."""
    parser = argparse.ArgumentParser(program)
    for option in ("--bootstrap-server", "--allow-principal", "--topic", "--transactional-id"):
        parser.add_argument(option)
    for option in ("--config", "--operation"):
        parser.add_argument(option, action="append", default=[])
    for option in ("--create", "--add"):
        parser.add_argument(option, action="store_true")
    parser.add_argument("--partitions", type=int, default=1)
    lines = [line for line in listing.splitlines() if line.strip().startswith(program)]
    assert lines, listing
    return [parser.parse_args(shlex.split(line)[1:]) for line in lines]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def servers(authority):
    with secured_postgres(authority) as postgres, SecuredKafka(authority) as kafka:
        yield postgres, kafka


@pytest.fixture
def locked(servers, authority):
    postgres, kafka = servers
    with LockedDown(postgres.create_database(), kafka, authority) as pipeline:
        pipeline.provision()
        yield pipeline


@pytest.fixture(scope="module")
def provisioned(servers, authority):
    postgres, kafka = servers
    with LockedDown(postgres.create_database(), kafka, authority) as pipeline:
        pipeline.provision()
        yield pipeline


@pytest.fixture
def refused(provisioned):
    """One pipeline for every test in which it is refused. Each leaves it as it was."""
    yield provisioned
    for daemon in provisioned.daemons:
        daemon.kill()
    provisioned.kafka.grant_only(provisioned.name, provisioned.acls)
    provisioned.assert_kept_its_secrets()


@pytest.mark.extended
def test_every_command_works_with_just_the_topics_and_acls_that_doctor_lists(locked):
    db = locked.db
    assert locked.command("doctor").returncode == 0, locked.command_output
    daemon = locked.start()
    encrypted = (
        "SELECT DISTINCT ssl, client_dn FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = %s"
    )
    assert db.rows(encrypted, [locked.name]) == [(True, f"/CN={locked.name}")]
    db.execute("TRUNCATE t")
    db.execute("INSERT INTO t VALUES (2, %s)", [locked.new_secret()])
    locked.assert_mirrors("t")

    for command in (["snapshot", "public.t", "--wait"], ["verify", "--repair"], ["status", "--json"]):
        assert locked.command(*command).returncode == 0, locked.command_output
    assert daemon.metric("walferry_restarts_total") == 0
    locked.assert_kept_its_secrets()
    assert daemon.stop() == 0
    for command in (["reset", "--yes"], ["drop", "--yes"]):
        assert locked.command(*command).returncode == 0, locked.command_output
    locked.assert_kept_its_secrets()


@pytest.mark.extended
def test_a_large_record_needs_no_right_to_read_the_brokers_request_limit(locked):
    set_limit(locked, 3_000_000)
    insert_large(locked, 2, 2)
    locked.start()
    locked.assert_mirrors("t")


def test_passwords_that_change_in_their_files_are_used_for_the_next_connections(locked):
    daemon = locked.start()
    locked.change_passwords()
    locked.db.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", [locked.name]
    )
    locked.db.execute("INSERT INTO t VALUES (2, 'after the change')")
    locked.assert_mirrors("t")
    assert daemon.metric("walferry_restarts_total") >= 1
    locked.assert_kept_its_secrets()


@pytest.mark.extended
def test_a_right_that_is_taken_away_blocks_the_daemon_until_it_is_given_back(locked):
    daemon = locked.start()
    locked.revoke(locked.topic("t"), AclOperation.WRITE)
    locked.db.execute("INSERT INTO t VALUES (2, %s)", [locked.new_secret()])
    assert daemon.wait_state("blocked")["reason"] == "rights"
    # The broker's refusal names no topic, but the checks of the next attempt do.
    daemon.wait_until(lambda: locked.topic("t") in daemon.status()["detail"], "the topic to be named")

    locked.kafka.grant_only(locked.name, locked.acls)
    locked.assert_mirrors("t")
    assert [record.key["id"] for record in locked.records("t")] == [1, 2]
    locked.assert_kept_its_secrets()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("command", "resource", "right"),
    [
        ("doctor", "public.t", "Write"),
        ("run", "public.t", "Write"),
        ("run", "public.t", "DescribeConfigs"),
        ("run", "walferry-state", "Read"),
        ("run", "walferry", "Write"),
    ],
)
def test_a_missing_acl_is_named_with_its_resource(refused, command, resource, right):
    resource = f"{refused.name}.{resource}"
    refused.revoke(resource, OPERATIONS[right.upper()])
    _before, _, error = refused.refusal(command).partition("error:")
    assert resource in error
    assert right in error


def test_a_role_without_replication_or_select_is_told_of_both(refused, cleanup):
    role = refused.name
    refused.db.execute(f"ALTER ROLE {role} NOREPLICATION; REVOKE SELECT ON t FROM {role}")
    cleanup.callback(refused.db.execute, f"ALTER ROLE {role} REPLICATION; GRANT SELECT ON t TO {role}")
    said = refused.refusal("doctor")
    assert "REPLICATION;" in said
    assert f"GRANT SELECT ON public.t TO {role};" in said


def test_wrong_passwords_are_refused_on_both_sides_without_being_shown(refused):
    wrong = {
        "postgres_url": make_conninfo(refused.conninfo, password=refused.new_secret()),
        "postgres_password_file": None,
        "kafka_sasl_password": refused.new_secret(),
        "kafka_sasl_password_file": None,
    }
    said = refused.refusal("doctor", **wrong)
    assert "password authentication failed" in said
    assert "WALFERRY_KAFKA_SASL_" in said
    for command in ("run", "status", "verify"):
        refused.refusal(command, **wrong)


@pytest.mark.extended
def test_a_server_that_another_authority_vouches_for_is_refused_on_both_sides(refused, tmp_path):
    stranger = Authority(tmp_path).certificate
    url = make_conninfo(refused.conninfo, sslrootcert=stranger)
    assert "certificate verify failed" in refused.refusal("run", postgres_url=url)
    assert "certificate" in refused.refusal("run", kafka_ssl_ca_location=stranger)


@pytest.mark.extended
def test_a_client_without_its_certificate_is_refused_on_both_sides(refused):
    url = make_conninfo(refused.conninfo, sslcertmode="disable")
    assert "client certificate" in refused.refusal("run", postgres_url=url)
    assert "certificate" in refused.refusal(
        "run", kafka_ssl_certificate_location=None, kafka_ssl_key_pem_file=None
    )


def test_a_malformed_url_or_key_is_refused_without_being_shown(refused):
    assert "POSTGRES_URL" in refused.refusal(
        "run", postgres_url=f"postgresql://u:{refused.new_secret()}%@/db"
    )
    key = {"kafka_ssl_key_pem_file": None, "kafka_ssl_key_pem": refused.new_secret()}
    assert "ssl.key.pem" in refused.refusal("run", **key)


def test_each_kind_of_client_gets_its_msk_token_from_the_signer(monkeypatch):
    """Signing is arithmetic on made-up credentials, and nothing listens at the brokers' address."""
    credentials = {"AWS_ACCESS_KEY_ID": "MADEUPKEYID", "AWS_SECRET_ACCESS_KEY": "made-up"}
    files = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], "/dev/null")
    for name, value in {**credentials, **files, "AWS_EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    tokens, sign = [], MSKAuthTokenProvider.generate_auth_token

    def recording(region):
        tokens.append(sign(region))
        return tokens[-1]

    monkeypatch.setattr(MSKAuthTokenProvider, "generate_auth_token", recording)
    settings = {
        "WALFERRY_POSTGRES_URL": "dbname=unused",
        "WALFERRY_KAFKA_BOOTSTRAP_SERVERS": f"127.0.0.1:{free_port()}",
        "WALFERRY_KAFKA_MSK_REGION": "eu-west-1",
    }
    clients = Clients(load(settings), Watchdog(60))
    built = [clients.admin, clients.producer({}, {}), clients.consumer(10)]
    wait_until(lambda: [client.poll(0) for client in built] and len(tokens) == 3, "a token for each client")
    built[-1].close()

    for token, _expiry in tokens:
        query = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "==").decode()).query)
        assert query["Action"] == ["kafka-cluster:Connect"]
        key_id, _day, region, *_ = query["X-Amz-Credential"][0].split("/")
        assert (key_id, region) == ("MADEUPKEYID", "eu-west-1")


@pytest.mark.extended
def test_checkpoints_that_may_not_be_read_and_records_that_may_not_be_deleted_are_reported(locked):
    def grant(topic, *operations):
        literal, user, allow = ResourcePatternType.LITERAL, f"User:{locked.name}", AclPermissionType.ALLOW
        for operation in operations:
            locked.acls.append(AclBinding(ResourceType.TOPIC, topic, literal, user, "*", operation, allow))
        locked.kafka.grant_only(locked.name, locked.acls)

    assert "may not read every other pipeline's state topic" in locked.command("doctor").stdout
    closed, topic = f"{locked.name}-other.walferry-state", locked.topic("t")
    locked.kafka.create_topic(closed)
    grant(closed, AclOperation.DESCRIBE)
    locked.db.execute("INSERT INTO t SELECT generate_series(2, 30)")
    assert locked.start().logs(f"may not read topic {closed}")

    locked.command("pause", "t", "--discard", "--wait").check_returncode()
    locked.kafka.admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
    refused = locked.command("resume", "t", "--wait")
    assert (refused.returncode, "grant Delete and AlterConfigs" in refused.stderr) == (2, True)

    grant(topic, AclOperation.DELETE, AclOperation.ALTER_CONFIGS)
    locked.assert_mirrors("t")
    assert len({(each.partition, each.raw_key) for each in locked.records("t")}) == 30
