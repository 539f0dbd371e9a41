"""Large transactions for the tables of this folder's `db`."""

from tests.support.pauses import TOASTED


def fill(table, first, count=1500):
    last = first + count - 1
    return f"INSERT INTO {table} (id, v) SELECT n, 'row ' || n FROM generate_series({first}, {last}) n"


def interleaved(db):
    with db.connect() as one, db.connect() as two, db.connect() as three:
        one.execute(f"BEGIN; {fill('t', 0)}")
        two.execute(f"BEGIN; {fill('t', 2000)}; {fill('parts', 0)}")
        three.execute(f"BEGIN; {fill('t', 4000)}")
        db.execute("INSERT INTO other VALUES (1)")
        one.execute(f"UPDATE t SET v = {TOASTED} WHERE id < 30; DELETE FROM t WHERE id % 7 = 6")
        with two.cursor().copy("COPY other (id) FROM STDIN") as copy:  # many rows at one LSN
            copy.write("".join(f"{number}\n" for number in range(100, 2000)))
        two.execute("COMMIT")
        three.execute("ROLLBACK")
        db.execute("SELECT pg_logical_emit_message(false, 'note', 'between')")
        one.execute(f"{fill('other', 1900)} ON CONFLICT (id) DO UPDATE SET v = 'again'; COMMIT")


def savepoints(db, await_stream=lambda: None):
    """A server that finds a subtransaction rolled back already need not stream it, hence `await_stream`."""
    with db.connect() as session:
        session.execute(f"""
            BEGIN; INSERT INTO t VALUES (10000);
            SAVEPOINT a; {fill("t", 10001)}; SAVEPOINT b; {fill("parts", 10000)}; RELEASE b;
            {fill("other", 10000)}
        """)
        await_stream()
        session.execute(f"""
            ROLLBACK TO a; {fill("other", 11000)};
            SAVEPOINT c; {fill("parts", 10000, 700)}; RELEASE c;
            DO $$ BEGIN FOR n IN 12000..12600 LOOP
                BEGIN INSERT INTO t VALUES (n); PERFORM 1 / (n % 3); EXCEPTION WHEN division_by_zero THEN END;
            END LOOP; END $$;
            COMMIT
        """)


def without_changes(db):
    db.execute(fill("unpublished", 0))
    db.execute(f"BEGIN; SAVEPOINT a; {fill('t', 20000)}; ROLLBACK TO a; COMMIT")
    db.execute("INSERT INTO other VALUES (2)")


def prepared(db):
    db.execute(f"BEGIN; {fill('t', 30000)}; PREPARE TRANSACTION 'kept'")
    db.execute(f"BEGIN; {fill('t', 32000)}; PREPARE TRANSACTION 'undone'")
    db.execute("INSERT INTO other VALUES (3)")
    db.execute("ROLLBACK PREPARED 'undone'")
    db.execute("COMMIT PREPARED 'kept'")


def truncates_and_ddl(db):
    db.execute(f"BEGIN; ALTER TABLE t ADD never int; {fill('t', 40000)}; ROLLBACK")
    db.execute("INSERT INTO t VALUES (40000)")
    db.execute(f"""
        {fill("t", 42000)}; ALTER TABLE t ADD later int; UPDATE t SET later = 1 WHERE id >= 42000;
        TRUNCATE other, parts; {fill("parts", 40000)}; {fill("other", 40000, 5)}
    """)
    db.execute("INSERT INTO t (id, later) VALUES (44000, 2)")
