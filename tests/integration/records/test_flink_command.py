"""`walferry flink-sql` on a real catalog and checkpoint. tests/peer runs what it prints."""


def test_it_declares_the_tables_that_have_keys_under_the_daemons_settings(db, pipeline):
    db.execute("CREATE TABLE orders (id int PRIMARY KEY, total numeric(8,2)); CREATE TABLE notes (n int)")
    pipeline.publish()
    pipeline.start()
    pipeline.drain()

    done = pipeline.command("flink-sql", "--native", "*.total")
    assert done.returncode == 0, done.stderr
    assert f"'topic' = '{pipeline.topic('orders')}'" in done.stdout
    assert "`total` DECIMAL(8, 2)" in done.stdout
    assert "notes" not in done.stdout
    assert "not declared: table public.notes has no key" in done.stderr

    for arguments, settings, complaint in [
        (["notes"], {}, "give it a primary key"),
        (["Orders", "--native", "totl"], {}, "--native totl matches no column"),
        (["orders"], {"topic_prefix": "other"}, "run the command with the daemon's settings"),
    ]:
        refused = pipeline.command("flink-sql", *arguments, **settings)
        assert (refused.returncode, refused.stdout) == (2, "")
        assert complaint in refused.stderr
