"""Whether a request to commit may still be on its way to the broker.

An EndTxn request names a producer and its epoch, but no transaction: the broker commits whichever
transaction of that epoch is open when the request arrives. If the connection fails first, librdkafka sends
the request again and reports success. The first copy can then arrive during the next transaction, and
commit a part of it. Only a new epoch makes that copy harmless.

librdkafka has no API that tells of the second try. Its error callback leaves out an error that repeats
within 30 seconds, and its statistics come on a timer. Its debug log for transactions does name the outcome
of every EndTxn, before the commit returns. A commit counts as clean only if that log says so, and so a
librdkafka that words it differently makes walferry slow, but never wrong. Every release that pyproject.toml
allows needs this, and words it as below.
"""

import logging

_log = logging.getLogger("librdkafka")

_OUTCOME = "EndTxn returned "
_NEW_PARTITION = "as part of transaction"
_COMMITTED = "NO_ERROR"
_BUSY = "CONCURRENT_TRANSACTIONS"  # the broker has answered this request, so it is spent


class CommitOutcomes:
    """Stands in for the producer's logger, and passes its lines on."""

    def __init__(self, debug: str) -> None:
        """`debug` is the user's own value for librdkafka's property of that name."""
        self.config = {"logger": self, "debug": f"{debug},eos" if debug else "eos", "log_level": 7}
        self.partitions = 0
        """How often the log has told of a partition's first record in a transaction. Only speed needs it."""
        self._passes_debug = bool(debug)
        self._outcomes: list[str] = []

    def log(self, level: int, template: str, facility: str, client: str, line: str) -> None:
        if facility == "ENDTXN" and _OUTCOME in line:
            self._outcomes.append(line.partition(_OUTCOME)[2].partition(" ")[0])
        elif facility == "ADDPARTS" and _NEW_PARTITION in line:
            self.partitions += 1
        if level > logging.DEBUG or self._passes_debug:
            _log.log(level, template, facility, client, line)

    def take_doubt(self) -> str | None:
        """What went wrong on the way to the commit that has just succeeded, if anything did."""
        outcomes = [outcome for outcome in self._outcomes if outcome != _BUSY]
        self._outcomes.clear()
        return None if outcomes == [_COMMITTED] else ", ".join(dict.fromkeys(outcomes)) or "no report"
