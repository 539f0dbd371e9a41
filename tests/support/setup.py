"""Preparing a database as its administrator would, with `walferry setup` and psql."""

import subprocess


def psql(db, script, user="postgres"):
    """Runs a script to its end, whatever its exit code."""
    command = [db.server.bin / "psql", "--no-psqlrc", "--quiet", db.url.replace("postgres@", f"{user}@")]
    return subprocess.run(command, input=script, capture_output=True, text=True, check=False)


def printed_script(pipeline, *arguments, user="postgres", **settings):
    url = pipeline.db.url.replace("postgres@", f"{user}@")
    done = pipeline.command("setup", *arguments, postgres_url=url, kafka_bootstrap_servers=None, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def set_up(pipeline, *arguments, user="postgres", **settings):
    """Runs the script twice, and returns it. The pipeline then signs in as the role of its own name."""
    script = printed_script(pipeline, *arguments, user=user, **settings)
    for _ in range(2):
        done = psql(pipeline.db, script, user)
        assert done.returncode == 0, f"{done.stderr}\n{script}"
    pipeline.configure(postgres_url=pipeline.db.url.replace("postgres@", f"{pipeline.name}@"))
    return script
