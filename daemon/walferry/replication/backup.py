"""BASE_BACKUP: its options, and its files as readable streams, on every supported server version.

Before PostgreSQL 15, the server sends each archive and the manifest in a COPY of its own. From 15 on it sends
one COPY of typed messages. Both are turned into the same sequence: a heading that names a file, that file's
chunks, then the next heading.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import psycopg
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from walferry.protocol import LSN, ProtocolError
from walferry.protocol.reader import Reader
from walferry.replication import copy_data
from walferry.replication.errors import require_version
from walferry.replication.syntax import literal

MANIFEST_NAME = "backup_manifest"

_TAR_TERMINATOR = bytes(1024)


@dataclass(frozen=True, slots=True, kw_only=True)
class BackupOptions:
    """The options of BASE_BACKUP. Unlike the server's, these defaults include the WAL and a manifest."""

    label: str = "walferry base backup"
    progress: bool = False
    """Estimate each tablespace's size first."""
    checkpoint: Literal["spread", "fast"] = "spread"
    wal: bool = True
    """Include the WAL that a server needs to start from the backup."""
    wait: bool = True
    """Wait until that WAL has been archived, if the server archives."""
    max_rate: int | None = None
    """Kilobytes a second, from 32 to 1048576."""
    tablespace_map: bool = False
    """Describe the links in pg_tblspc by a `tablespace_map` file, and leave them out of the archive."""
    verify_checksums: bool = True
    manifest: bool | Literal["force-encode"] = True
    manifest_checksums: Literal["NONE", "CRC32C", "SHA224", "SHA256", "SHA384", "SHA512"] = "CRC32C"
    incremental: bool = False
    """Send only what changed since the backup whose manifest this connection uploaded."""

    def __post_init__(self) -> None:
        if self.checkpoint not in ("spread", "fast"):
            raise ValueError(f"checkpoint must be 'spread' or 'fast', not {self.checkpoint!r}")


@dataclass(frozen=True, slots=True)
class Tablespace:
    """The main data directory has no `oid` or `location`. `size` is in bytes, and needs `progress`."""

    oid: int | None
    location: str | None
    size: int | None


class _Heading(NamedTuple):
    """What the server says of a backup's file before it sends the contents."""

    name: str
    tablespace: Tablespace | None


class BackupFile(io.RawIOBase):
    """One file of a backup: a tar archive of `tablespace`, or the manifest if that is None.

    It can be read only until the next file is taken from the backup.
    """

    name: str
    tablespace: Tablespace | None

    def __init__(self, heading: _Heading, chunks: Iterator[memoryview]) -> None:
        self.name, self.tablespace = heading
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.closed:
            raise ValueError(f"{self.name} is closed: read each file of a backup before taking the next")
        while not self._rest:
            if (chunk := next(self._chunks, None)) is None:
                return 0
            self._rest = chunk
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


class BaseBackup:
    """A backup in progress, and an iterator over its files. Closing it early cancels it.

    It is valid only once iteration has ended without an error, which sets `end_lsn`.
    """

    options: BackupOptions
    tablespaces: tuple[Tablespace, ...]
    start_lsn: LSN
    start_timeline: int
    end_lsn: LSN | None = None
    end_timeline: int | None = None
    bytes_received: int = 0

    def __init__(self, connection: psycopg.Connection[Any], options: BackupOptions) -> None:
        if options.incremental:
            require_version(connection, 17, "incremental")
        self.options = options
        self._connection = connection
        self._encoding = connection.info.encoding

        single_copy = connection.info.server_version >= 150000
        command = _command(options) if single_copy else _command_before_15(options)
        results = copy_data.start_command(connection.pgconn, command.encode(self._encoding))
        start, listing, _ = _expect(results, ExecStatus.TUPLES_OK, ExecStatus.TUPLES_OK, ExecStatus.COPY_OUT)
        self.start_lsn, self.start_timeline = _position(start)
        self.tablespaces = tuple(self._tablespace(listing, row) for row in range(listing.ntuples))

        self._parts = self._read_single_copy() if single_copy else self._read_separate_copies()
        self._heading: _Heading | None = None
        self._file: BackupFile | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._parts = iter(())
        self._heading = None
        if self.end_lsn is None:
            copy_data.abandon_command(self._connection)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BackupFile:
        if self._file is not None:
            self._file.close()
        for _unread in self._chunks():
            pass
        if self._heading is None:
            raise StopIteration
        self._file = BackupFile(self._heading, self._chunks())
        self._heading = None
        return self._file

    def _chunks(self) -> Iterator[memoryview]:
        """The data up to the next file's heading, which is kept for `__next__`."""
        while self._heading is None:
            part = next(self._parts, None)
            if isinstance(part, memoryview):
                self.bytes_received += len(part)
                yield part
            elif part is not None:
                self._heading = part
            elif self.end_lsn is not None:
                return
            else:
                raise psycopg.OperationalError("the backup failed or was closed before its end")

    def _read_single_copy(self) -> Iterator[_Heading | memoryview]:
        archives = iter(self.tablespaces)
        for payload in self._payloads():
            match bytes(payload[:1]):
                case b"d":
                    yield payload[1:]
                case b"n":
                    if (tablespace := next(archives, None)) is None:
                        raise ProtocolError("the backup has more archives than tablespaces")
                    yield _Heading(Reader(payload[1:], self._encoding).string(), tablespace)
                case b"m":
                    yield _Heading(MANIFEST_NAME, None)
                case b"p":
                    pass  # The server's count of progress. `bytes_received` is ours, on every version.
                case kind:
                    raise ProtocolError(f"a base backup has no message of type {kind!r}")
        self._read_end()

    def _read_separate_copies(self) -> Iterator[_Heading | memoryview]:
        headings = [_Heading(f"{each.oid or 'base'}.tar", each) for each in self.tablespaces]
        if self.options.manifest:
            headings.append(_Heading(MANIFEST_NAME, None))
        for heading in headings:
            yield heading
            yield from self._payloads()
            if heading is headings[-1]:
                self._read_end()
            else:
                _expect(self._results(), ExecStatus.COPY_OUT)
            if heading.tablespace:
                yield memoryview(_TAR_TERMINATOR)  # These versions leave it to the client.

    def _payloads(self) -> Iterator[memoryview]:
        pgconn = self._connection.pgconn
        while (payloads := copy_data.receive(pgconn, 60, copy_data.BATCH_BYTES)) is not None:
            yield from payloads

    def _results(self) -> list[PGresult]:
        results = copy_data.read_results(self._connection.pgconn, timeout=None)
        return [result for result in results if result.status != ExecStatus.COMMAND_OK]

    def _read_end(self) -> None:
        (end,) = _expect(self._results(), ExecStatus.TUPLES_OK)
        self.end_lsn, self.end_timeline = _position(end)

    def _tablespace(self, listing: PGresult, row: int) -> Tablespace:
        oid, location, kilobytes = copy_data.row_values(listing, row)
        return Tablespace(
            int(oid) if oid else None,
            location.decode(self._encoding, "surrogateescape") or None,
            int(kilobytes) * 1024 if kilobytes else None,
        )


def _expect(results: list[PGresult], *statuses: ExecStatus) -> list[PGresult]:
    actual = [ExecStatus(result.status).name for result in results]
    if actual != [status.name for status in statuses]:
        raise ProtocolError(f"a base backup cannot go on with the results {actual}")
    return results


def _position(result: PGresult) -> tuple[LSN, int]:
    lsn, timeline = copy_data.row_values(result)
    return LSN.parse(lsn.decode()), int(timeline)


def _common_words(options: BackupOptions) -> list[str]:
    words = [f"LABEL {literal(options.label)}"]
    flags = {"PROGRESS": options.progress, "WAL": options.wal, "TABLESPACE_MAP": options.tablespace_map}
    words += [word for word, chosen in flags.items() if chosen]
    if options.max_rate is not None:
        words.append(f"MAX_RATE {options.max_rate:d}")
    if options.manifest:
        words.append(f"MANIFEST {literal('yes' if options.manifest is True else options.manifest)}")
        words.append(f"MANIFEST_CHECKSUMS {literal(options.manifest_checksums)}")
    return words


def _command(options: BackupOptions) -> str:
    flags = {
        "CHECKPOINT 'fast'": options.checkpoint == "fast",
        "WAIT false": not options.wait,
        "VERIFY_CHECKSUMS false": not options.verify_checksums,
        "INCREMENTAL": options.incremental,
    }
    words = _common_words(options) + [word for word, chosen in flags.items() if chosen]
    return f"BASE_BACKUP ({', '.join(words)})"


def _command_before_15(options: BackupOptions) -> str:
    flags = {
        "FAST": options.checkpoint == "fast",
        "NOWAIT": not options.wait,
        "NOVERIFY_CHECKSUMS": not options.verify_checksums,
    }
    words = _common_words(options) + [word for word, chosen in flags.items() if chosen]
    return f"BASE_BACKUP {' '.join(words)}"
