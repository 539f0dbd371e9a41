"""Which releases of PostgreSQL walferry takes, and which it warns of."""

from collections.abc import Iterator

from walferry.errors import Advice, SetupError

OLDEST_MAJOR, NEWEST_TESTED_MAJOR = 13, 18

# Before these minor releases, decoding could go on with its old idea of which tables are published.
_FIRST_SOUND_MINOR = {13: 21, 14: 18, 15: 13, 16: 9, 17: 5}


def check_version(number: int) -> Iterator[Advice]:
    """`number` is the server's `server_version_num`."""
    major, minor = divmod(number, 10000)
    if major < OLDEST_MAJOR:
        raise SetupError(f"walferry needs PostgreSQL {OLDEST_MAJOR} or later", reason="server")
    if major > NEWEST_TESTED_MAJOR:
        yield Advice(
            f"PostgreSQL {major} is newer than {NEWEST_TESTED_MAJOR}, the last that walferry was tested on",
            why="A major release can change what a publication sends.",
            fix="look for a later walferry, and until then run `walferry verify` after each migration",
        )
    if minor < (sound := _FIRST_SOUND_MINOR.get(major, 0)):
        yield Advice(
            f"PostgreSQL {major}.{minor} can lose changes of a table that joins a publication",
            why="If a transaction is writing to the table at that moment, the server may never send some"
            " of the table's later changes, and it reports no error.",
            fix=f"upgrade to the latest {major}.x ({major}.{sound} mends it), and run `walferry verify"
            " --repair`. Until then, add a table only like this: BEGIN; LOCK TABLE <table> IN SHARE MODE;"
            " ALTER PUBLICATION <publication> ADD TABLE <table>; COMMIT;",
        )
