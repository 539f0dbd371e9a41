# The headers of CONSUMER_METADATA: a record's order, and its arrays' bounds. records/header.py describes them.

cdef str ORDER_HEADER = "__walferry.order"
cdef str BOUNDS_HEADER = "__walferry.bounds"
cdef bytes NO_DEFINITION = b"0000000000000000"

cdef enum:
    HEADER_LENGTH = 72
    HEADER_SIZE = 88  # with its name
    VERSION_LENGTH = 16
    CAPITAL = 0x20  # a letter without this bit is a capital


@cython.final
cdef class Epoch:
    """Shared by all the plans of a pipeline, since they are made before its checkpoint is read."""

    cdef public uint32_t number


cdef inline char* put_hex(char* target, uint64_t number, int width) noexcept:
    """Writes a field and the dot after it."""
    cdef const char* digits = b"0123456789abcdef"
    cdef int index
    for index in range(width - 1, -1, -1):
        target[index] = digits[number & 15]
        number >>= 4
    target[width] = c'.'
    return target + width + 1


cdef list with_order(list headers, Epoch epoch, Stamp stamp, uint8_t kind, bytes version):
    cdef char content[HEADER_LENGTH + 1]
    cdef char* at = put_hex(content, epoch.number, 8)
    if len(version) != VERSION_LENGTH:
        raise ValueError("a definition's version has sixteen digits")
    at = put_hex(at, stamp.numbers.commit_lsn, 16)
    at = put_hex(at, stamp.numbers.ordinal, 12)
    at[0] = kind
    at[1] = at[2 + VERSION_LENGTH] = c'.'
    memcpy(at + 2, PyBytes_AS_STRING(version), VERSION_LENGTH)
    put_hex(at + 3 + VERSION_LENGTH, stamp.get(Field.COMMIT_US), 14)
    header = (ORDER_HEADER, PyBytes_FromStringAndSize(content, HEADER_LENGTH))
    return [header] if headers is None else [*headers, header]


cdef tuple ordered_event(tuple record, Epoch epoch, Stamp stamp, int64_t step):
    """For a record that holds no table's row. It stands `step` after the stamp's own ordinal."""
    topic, key, value, headers = record
    stamp = stamp.copy()
    stamp.numbers.ordinal += step
    return topic, key, value, with_order(headers, epoch, stamp, c'e', NO_DEFINITION)


cdef list with_bounds(list headers, RowChange change, tuple array_columns, bint has_after):
    cdef dict rows = {
        "before": bounds_of(change.before, change.width, array_columns) if change.has_before else {},
        "after": bounds_of(change.after, change.width, array_columns) if has_after else {},
    }
    return [*(headers or ()), (BOUNDS_HEADER, json.dumps(rows, ensure_ascii=False, separators=(",", ":")).encode())]


cdef dict bounds_of(const Cell* cells, int width, tuple array_columns):
    cdef dict found = {}
    cdef int position
    for position, name, holds_arrays in array_columns:
        if not 0 <= position < width or cells[position].state != HAS_TEXT:
            continue
        text = rest_of(cells[position].text).decode()
        if holds_arrays and "]=" in text:
            found[name] = text
        elif text.startswith("["):
            found[name] = text.partition("=")[0]
    return found
