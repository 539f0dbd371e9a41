"""A row is published in the shape and under the name that its table had when it was written."""

from tests.support.pipelines import away, carry, changes


def rows(pipeline, table):
    return [row for *_, row in changes(pipeline, table)]


def test_columns_are_followed_within_one_transaction_and_the_rows_are_then_published_again(running):
    carry(running, "live", "id int PRIMARY KEY, v text")

    running.db.execute(
        """INSERT INTO live VALUES (1, 'a');
           ALTER TABLE live ADD n int DEFAULT 7; INSERT INTO live VALUES (2, 'b', NULL);
           ALTER TABLE live RENAME v TO w; INSERT INTO live VALUES (3, 'c');
           ALTER TABLE live ALTER n TYPE text; INSERT INTO live VALUES (4, 'd', '8')"""
    )

    assert [row for op, _, row in changes(running, "live") if op == "c"] == [
        {"id": 1, "v": "a"},
        {"id": 2, "v": "b", "n": None},
        {"id": 3, "w": "c", "n": 7},
        {"id": 4, "w": "d", "n": "8"},
    ]
    running.assert_mirrors("live")


def test_rows_keep_their_columns_and_key_though_the_table_was_altered_and_dropped_since(running):
    carry(running, "dropped", "a int, id int, v text, PRIMARY KEY (id, a)")

    with away(running):
        running.db.execute("INSERT INTO dropped VALUES (0, 1, 'a')")
        running.db.execute("ALTER TABLE dropped DROP v, ADD w int, REPLICA IDENTITY FULL")
        running.db.execute("INSERT INTO dropped VALUES (0, 2, 5)")
        running.db.execute("DROP TABLE dropped")

    assert rows(running, "dropped") == [{"a": 0, "id": 1, "v": "a"}, {"a": 0, "id": 2, "w": 5}]
    assert [record.raw_key for record in running.records("dropped")] == [b'{"id":1,"a":0}', b'{"id":2,"a":0}']


def test_a_table_that_came_and_went_unseen_still_delivers_its_rows_of_types_that_went_with_it(running):
    with away(running):
        running.db.execute(
            """CREATE TYPE mood AS ENUM ('up', 'down'); CREATE TYPE pair AS (a int, b text);
               CREATE DOMAIN small AS int; CREATE DOMAIN smaller AS small; CREATE DOMAIN list AS int[];
               CREATE TABLE brief (id smaller PRIMARY KEY, m mood, ms mood[], p pair, l list);
               INSERT INTO brief VALUES (1, 'up', '{up,down}', '(1,x)', '{1,2}')"""
        )
        running.db.execute("DROP TABLE brief; DROP TYPE mood, pair; DROP DOMAIN smaller, small, list")

    assert changes(running, "brief") == [
        ("c", {"id": 1}, {"id": 1, "m": "up", "ms": ["up", "down"], "p": "(1,x)", "l": [1, 2]})
    ]


def test_a_renamed_table_fills_its_new_topic_and_leaves_its_earlier_rows_in_the_old(running):
    carry(running, "before", "id int PRIMARY KEY, v text")

    with away(running):
        running.db.execute("INSERT INTO before VALUES (1, 'a')")
        running.db.execute("ALTER TABLE before RENAME TO after; INSERT INTO after VALUES (2, 'b')")

    assert rows(running, "before") == [{"id": 1, "v": "a"}]
    running.assert_mirrors("after")


def test_a_table_that_takes_anothers_name_takes_over_its_topic(running):
    carry(
        running, "current", "id int PRIMARY KEY, v text", "INSERT INTO current VALUES (1, 'old'), (2, 'old')"
    )
    carry(running, "next", "id int PRIMARY KEY, v text", "INSERT INTO next VALUES (2, 'new'), (3, 'new')")

    running.db.execute(
        """UPDATE current SET v = 'older';
           ALTER TABLE current RENAME TO former; ALTER TABLE next RENAME TO current;
           INSERT INTO current VALUES (4, 'new')"""
    )

    running.assert_mirrors("current")
    running.assert_mirrors("former")


def test_a_renamed_key_column_leaves_no_record_under_the_old_key(running):
    carry(running, "respelt", "id int PRIMARY KEY, v text", "INSERT INTO respelt VALUES (1, 'a')")

    running.db.execute(
        """INSERT INTO respelt VALUES (2, 'b'); ALTER TABLE respelt RENAME id TO number;
           DELETE FROM respelt WHERE number = 1"""
    )

    running.assert_mirrors("respelt")


def test_a_label_added_to_an_enum_arrives(running):
    running.db.execute("CREATE TYPE size AS ENUM ('s')")
    carry(running, "sized", "id int PRIMARY KEY, v size", "INSERT INTO sized VALUES (1, 's')")

    running.db.execute("ALTER TYPE size ADD VALUE 'm'")
    running.db.execute("INSERT INTO sized VALUES (2, 'm')")

    running.assert_mirrors("sized")


def test_a_table_keeps_no_row_of_a_predecessor_that_was_never_seen(running):
    with away(running):
        for columns, key in (("id int", 1), ("id int PRIMARY KEY", 2), ("id int PRIMARY KEY", 3)):
            running.db.execute(f"DROP TABLE IF EXISTS heir; CREATE TABLE heir ({columns})")
            running.db.execute("INSERT INTO heir VALUES (%s)", [key])

    running.assert_mirrors("heir")


def test_the_topic_of_a_dropped_table_may_be_deleted_and_is_made_anew_for_a_successor(running):
    daemon, topic = running.daemon, running.topic("again")
    carry(running, "again", "id int PRIMARY KEY", "INSERT INTO again VALUES (1)")
    running.db.execute("DROP TABLE again")
    daemon.wait_until(
        lambda: any(entry["table"] == "public.again" for entry in daemon.logs("no longer published")),
        "the table to be missed",
    )
    running.drain()
    running.kafka.delete_topics([topic])
    restarts = daemon.metric("walferry_restarts_total")

    running.db.execute("CREATE TABLE again (id int PRIMARY KEY)")
    daemon.wait_until(lambda: topic in running.kafka.topics(), "a new topic")
    running.db.execute("INSERT INTO again VALUES (2)")

    running.assert_mirrors("again")
    assert daemon.metric("walferry_restarts_total") == restarts
