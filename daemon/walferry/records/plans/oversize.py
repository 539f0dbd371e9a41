"""The advice for a record that is too large. It names every limit that must be raised, not just one."""

from walferry.fixes import Fix, alter_topic

LARGEST_RECORD = 999_000_000  # librdkafka sends no request of more than a billion bytes

_BATCH_OVERHEAD = 1024  # Kafka's limits are on a batch and a request, which add less than this to one record
_SURELY_FITS_THE_QUEUE = 31 << 20  # the producer's queue holds 32 MiB by default
_SURELY_FITS_A_REQUEST = 99 << 20  # a broker reads 100 MiB by default
_COPIES_IN_MEMORY = 7
_OTHER_MEMORY_MIB = 200


def oversize_fix(topic: str, size: int) -> str:
    if size > LARGEST_RECORD:
        return f"leave the column out with WALFERRY_EXCLUDE_COLUMNS, as no record can exceed {LARGEST_RECORD}"
    needed = size + _BATCH_OVERHEAD
    command = alter_topic(topic, f"max.message.bytes={needed}")
    if size > _SURELY_FITS_A_REQUEST:
        others = (
            ", and every broker's socket.request.max.bytes too"
            " (which walferry reads if it has DescribeConfigs on the cluster)"
        )
    else:
        others = " (and every broker's socket.request.max.bytes, if that is lower)"
    if size > _SURELY_FITS_THE_QUEUE:
        others += (
            f"; set WALFERRY_KAFKA_QUEUE_BUFFERING_MAX_KBYTES to {size // 1024 + 2} or more"
            f"; and give walferry {_COPIES_IN_MEMORY * (size >> 20) + _OTHER_MEMORY_MIB} MiB of memory"
        )
    return Fix(f"raise the topic's max.message.bytes to {needed} or more with ", command, others)
