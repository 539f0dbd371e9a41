# The growing buffer to which all output is written, and how each dialect writes an integer and a length.

cpdef enum Dialect:
    JSON
    AVRO
    PROTOBUF
    PLAIN  # a header's: text without quotes


cdef enum:
    FIRST_CAPACITY = 4096
    KEPT_CAPACITY = 1 << 20
    LONGEST_VARINT = 10
    MOST_DIGITS = 20

cdef uint8_t DIGIT_PAIRS[200]
DIGIT_PAIRS[:] = list(b"".join([b"%02d" % pair for pair in range(100)]))
cdef uint64_t POWERS_OF_TEN[MOST_DIGITS]
POWERS_OF_TEN[:] = [int("1" + "0" * zeros) for zeros in range(MOST_DIGITS)]


cdef inline bint is_binary(Dialect dialect) noexcept nogil:
    return dialect == Dialect.AVRO or dialect == Dialect.PROTOBUF


cdef inline int encode_varint(uint8_t* target, int64_t number, Dialect dialect) noexcept nogil:
    """Writes Avro's zigzag form or Protobuf's two's complement, and returns its size."""
    cdef uint64_t bits = <uint64_t>number
    cdef int size = 0
    if dialect == Dialect.AVRO:
        bits = ~(bits << 1) if number < 0 else bits << 1
    while bits > 0x7F:
        target[size] = <uint8_t>(bits | 0x80)
        bits >>= 7
        size += 1
    target[size] = <uint8_t>bits
    return size + 1


cdef inline void copy_bytes(uint8_t* target, const uint8_t* source, Py_ssize_t size) noexcept nogil:
    """A record is made of short pieces. Two moves that overlap copy one faster than a call of memcpy does."""
    if size > 32:
        memcpy(target, source, size)
    elif size >= 16:
        copy_ends(target, source, size, 16)
    elif size >= 8:
        copy_ends(target, source, size, 8)
    elif size >= 4:
        copy_ends(target, source, size, 4)
    elif size >= 2:
        copy_ends(target, source, size, 2)
    elif size:
        target[0] = source[0]


cdef inline void copy_ends(uint8_t* target, const uint8_t* source, Py_ssize_t size, int end) noexcept nogil:
    memcpy(target, source, end)
    memcpy(target + size - end, source + size - end, end)


cdef int out_of_memory() except -1 with gil:
    raise MemoryError


@cython.final
cdef class Buffer:
    cdef uint8_t* data
    cdef Py_ssize_t size
    cdef Py_ssize_t capacity
    cdef bint took_gil  # a value that was written here needed Python
    cdef bint lost_bounds  # an array that was written here does not begin at index 1

    def __cinit__(self):
        self.resize(FIRST_CAPACITY)

    def __dealloc__(self):
        PyMem_RawFree(self.data)

    cdef int resize(self, Py_ssize_t capacity) except -1 nogil:
        cdef void* data = PyMem_RawRealloc(self.data, capacity)
        if data == NULL:
            out_of_memory()
        self.data = <uint8_t*>data
        self.capacity = capacity
        return 0

    cdef inline int clear(self) except -1 nogil:
        """Also gives back the memory that one large row took."""
        self.size = 0
        return self.resize(FIRST_CAPACITY) if self.capacity > KEPT_CAPACITY else 0

    cdef inline int reserve(self, Py_ssize_t more) except -1 nogil:
        if more > self.capacity - self.size:
            self.resize(self.size + more + self.capacity // 2)
        return 0

    cdef inline uint8_t* extend(self, Py_ssize_t more) except NULL nogil:
        """Adds `more` bytes, which the caller fills."""
        self.reserve(more)
        self.size += more
        return self.data + self.size - more

    cdef inline int put(self, const void* data, Py_ssize_t size) except -1 nogil:
        memcpy(self.extend(size), data, size)
        return 0

    cdef inline int put_byte(self, uint8_t byte) except -1 nogil:
        self.extend(1)[0] = byte
        return 0

    cdef inline int put_bytes(self, bytes data) except -1 nogil:
        return self.put_rest(cursor_within(data))

    cdef inline int put_rest(self, Cursor text) except -1 nogil:
        copy_bytes(self.extend(left(&text)), text.at, left(&text))
        return 0

    cdef int put_digits(self, uint64_t number, int width) except -1 nogil:
        """Decimal digits, with zeros before them up to `width`, which is from 1 to 20."""
        while width < MOST_DIGITS and number >= POWERS_OF_TEN[width]:
            width += 1
        cdef uint8_t* digits = self.extend(width)
        while width >= 2:
            width -= 2
            memcpy(digits + width, DIGIT_PAIRS + number % 100 * 2, 2)
            number //= 100
        if width:
            digits[0] = c'0' + number
        return 0

    cdef inline int put_varint(self, int64_t number, Dialect dialect) except -1 nogil:
        self.reserve(LONGEST_VARINT)
        self.size += encode_varint(self.data + self.size, number, dialect)
        return 0

    cdef int insert_varint(self, Py_ssize_t position, int64_t number, Dialect dialect) except -1 nogil:
        """A length or a count comes first, but is known only afterwards."""
        cdef uint8_t varint[LONGEST_VARINT]
        cdef int size = encode_varint(varint, number, dialect)
        cdef Py_ssize_t moved = self.size - position
        self.extend(size)
        memmove(self.data + position + size, self.data + position, moved)
        memcpy(self.data + position, varint, size)
        return 0

    cdef inline int insert_length(self, Py_ssize_t start, Dialect dialect) except -1 nogil:
        return self.insert_varint(start, self.size - start, dialect)

    cdef inline int put_integer(self, int64_t number, Dialect dialect) except -1 nogil:
        if is_binary(dialect):
            return self.put_varint(number, dialect)
        if number >= 0:
            return self.put_digits(number, 1)
        self.put_byte(c'-')
        return self.put_digits(0 - <uint64_t>number, 1)

    cdef inline Py_ssize_t open_string(self, Dialect dialect) except -1 nogil:
        """Starts a string that needs no escapes. Pass the result to close_string."""
        if not is_binary(dialect):
            self.put_byte(c'"')
        return self.size

    cdef inline int close_string(self, Py_ssize_t start, Dialect dialect) except -1 nogil:
        return self.insert_length(start, dialect) if is_binary(dialect) else self.put_byte(c'"')

    cdef inline Cursor between(self, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
        """It is good until the next write, which may move the data."""
        return cursor_over(self.data + start, end - start)

    cdef inline bytes contents(self):
        return PyBytes_FromStringAndSize(<const char*>self.data, self.size)

    cdef inline bytes take_contents(self):
        cdef bytes contents = self.contents()
        self.clear()
        return contents
