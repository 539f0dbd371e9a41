"""Running `doctor` and `run` on a set-up that is wrong, and seeing that they change nothing."""

from tests.support.ports import free_port


def outcome(pipeline, command, **settings):
    done = pipeline.command(command, http_port=free_port(), on_blocked="exit", timeout=90, **settings)
    return done.returncode, done.stdout + done.stderr


def assert_both_refuse(pipeline, code, *phrases, **settings):
    """`doctor` and `run` exit with this code, say each phrase and leave no trace. Returns doctor's report."""
    before = traces(pipeline)
    reports = []
    for command in ("doctor", "run"):
        exit_code, said = outcome(pipeline, command, **settings)
        assert (exit_code, [phrase for phrase in phrases if phrase not in said]) == (code, []), said
        assert "Traceback" not in said
        assert traces(pipeline) == before
        reports.append(said)
    return reports[0]


def traces(pipeline):
    """Everything that a daemon makes or moves."""
    slots = "SELECT slot_name, confirmed_flush_lsn FROM pg_replication_slots WHERE database = %s ORDER BY 1"
    topics = [topic for topic in pipeline.kafka.topics() if topic.startswith(pipeline.name)]
    return (
        pipeline.db.rows(slots, [pipeline.db.name]),
        pipeline.db.rows("SELECT oid, pubname FROM pg_publication ORDER BY 1"),
        {topic: pipeline.kafka.end_offsets(topic) for topic in topics},
    )
