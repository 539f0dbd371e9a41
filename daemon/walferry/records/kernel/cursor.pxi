# The checked cursor through which all input is read. Its errors never quote the input: that may be a cell.

cdef struct Cursor:
    const uint8_t* at
    const uint8_t* end


cdef int malformed(const char* what) except -1 with gil:
    raise ProtocolError(f"PostgreSQL sent {what.decode()}")


cdef inline Cursor cursor_over(const void* data, Py_ssize_t size) noexcept nogil:
    return Cursor(<const uint8_t*>data, <const uint8_t*>data + size)


cdef inline Cursor cursor_within(bytes data) noexcept nogil:
    """For bytes that cannot be None."""
    return cursor_over(PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data))


cdef inline Cursor cursor_of(bytes data) except *:
    if data is None:
        raise TypeError("expected bytes")
    return cursor_within(data)


cdef inline Py_ssize_t left(const Cursor* cursor) noexcept nogil:
    return cursor.end - cursor.at


cdef inline bytes rest_of(Cursor cursor):
    return PyBytes_FromStringAndSize(<const char*>cursor.at, left(&cursor))


cdef inline bint is_same(Cursor one, Cursor other) noexcept nogil:
    return left(&one) == left(&other) and memcmp(one.at, other.at, left(&one)) == 0


cdef inline int peek(const Cursor* cursor) noexcept nogil:
    """The next byte, or -1 at the end."""
    return cursor.at[0] if cursor.at < cursor.end else -1


cdef inline bint at_digit(const Cursor* cursor) noexcept nogil:
    return c'0' <= peek(cursor) <= c'9'


cdef inline bint accept(Cursor* cursor, uint8_t byte) noexcept nogil:
    if peek(cursor) != byte:
        return False
    cursor.at += 1
    return True


cdef inline bint accept_word(Cursor* cursor, const char* word, Py_ssize_t size) noexcept nogil:
    if left(cursor) < size or memcmp(cursor.at, word, size) != 0:
        return False
    cursor.at += size
    return True


cdef inline int expect(Cursor* cursor, uint8_t byte) except -1 nogil:
    return 0 if accept(cursor, byte) else malformed("a value or a message that is not of its type's form")


cdef inline int expect_end(const Cursor* cursor) except -1 nogil:
    return 0 if cursor.at == cursor.end else malformed("bytes after the end of a value or a message")


cdef inline const uint8_t* take(Cursor* cursor, uint64_t size) except NULL nogil:
    if size > <uint64_t>left(cursor):
        malformed("a value or a message that ends early")
    cursor.at += size
    return cursor.at - size


cdef inline int read_byte(Cursor* cursor) except -1 nogil:
    return take(cursor, 1)[0]


cdef inline uint64_t read_unsigned(Cursor* cursor, int size) except? 0:
    """A big-endian integer of `size` bytes."""
    cdef const uint8_t* data = take(cursor, size)
    cdef uint64_t number = 0
    cdef int index
    for index in range(size):
        number = number << 8 | data[index]
    return number


cdef inline int64_t read_digits(Cursor* cursor, int fewest, int most) except -1 nogil:
    """A decimal number of up to `most` digits, which is at most 18."""
    cdef int64_t number = 0
    cdef int count = 0
    cdef Cursor rest = cursor[0]  # which the compiler can keep in registers
    while count < most and at_digit(&rest):
        number = number * 10 + (rest.at[0] - c'0')
        rest.at += 1
        count += 1
    if count < fewest:
        malformed("a value that lacks a digit")
    cursor.at = rest.at
    return number


cdef inline Cursor read_digit_run(Cursor* cursor) noexcept nogil:
    cdef Cursor run = cursor[0]
    while at_digit(cursor):
        cursor.at += 1
    run.end = cursor.at
    return run


cdef inline Cursor read_until(Cursor* cursor, uint8_t byte) noexcept nogil:
    """Everything before the next `byte`, or before the end."""
    cdef Cursor run = cursor[0]
    cdef const void* found = memchr(cursor.at, byte, left(cursor))
    if found != NULL:
        run.end = <const uint8_t*>found
    cursor.at = run.end
    return run
