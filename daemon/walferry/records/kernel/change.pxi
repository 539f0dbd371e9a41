# One change while it is converted: its cells, from pgoutput or from COPY, and where and when it was made.

cpdef enum Field:
    """What fills a slot of a template."""
    LSN
    XID
    COMMIT_MS
    COMMIT_US
    COMMIT_NS
    NOW_MS
    NOW_US
    NOW_NS
    ORIGIN_LSN
    TOTAL_ORDER
    TABLE_ORDER
    SEQUENCE
    TRANSACTION_ID
    ORIGIN
    BEFORE
    AFTER
    MESSAGE_START  # of a nested Protobuf message, whose length is written here at its end
    MESSAGE_END


cdef enum:
    NUMBER_FIELDS = 11  # those before SEQUENCE
    MOST_COLUMNS = 1664  # PostgreSQL's own limit for a row

cdef int64_t NO_NUMBER = INT64_MIN


cdef struct Numbers:
    int64_t of[NUMBER_FIELDS]
    int64_t id_lsn  # what follows the xid in the id of the transaction
    int64_t previous_commit_lsn
    int64_t sequence_lsn  # never lifted for its key, so that a transaction's sequences keep their order
    uint64_t commit_lsn  # or, with an ordinal of zero, the position at which a copied row lands
    uint64_t ordinal


@cython.final
cdef class Stamp:
    """Where and when a change was made. A new one stands for the present, outside any transaction."""

    cdef Numbers numbers
    cdef bytes origin

    def __init__(self, uint64_t lsn):
        cdef int index
        for index in range(NUMBER_FIELDS):
            self.numbers.of[index] = NO_NUMBER
        self.numbers.id_lsn = self.numbers.previous_commit_lsn = NO_NUMBER
        self.set(Field.LSN, lsn)
        self.numbers.commit_lsn = self.numbers.sequence_lsn = lsn
        self.read_clock()
        self.set_commit_time(self.get(Field.NOW_US))

    cdef inline int64_t get(self, Field field) noexcept nogil:
        return self.numbers.of[<int>field]

    cdef inline void set(self, Field field, int64_t number) noexcept:
        self.numbers.of[<int>field] = number

    cdef void set_commit_time(self, int64_t micros) noexcept:
        self.set(Field.COMMIT_MS, micros // 1000)
        self.set(Field.COMMIT_US, micros)
        self.set(Field.COMMIT_NS, <int64_t>(<uint64_t>micros * 1000))

    cdef int read_clock(self) except -1:
        cdef int64_t nanos = time_ns()
        self.set(Field.NOW_MS, nanos // 1_000_000)
        self.set(Field.NOW_US, nanos // 1000)
        self.set(Field.NOW_NS, nanos)
        return 0

    cdef Stamp copy(self):
        cdef Stamp stamp = Stamp.__new__(Stamp)
        stamp.numbers, stamp.origin = self.numbers, self.origin
        return stamp


cdef enum State:
    IS_NULL
    HAS_TEXT
    UNSENT  # left out of an old row, which has only the replica identity
    UNAVAILABLE  # an unchanged TOAST value, or a trimmed one
    ENCODED  # already in the target format


cdef struct Cell:
    State state
    Cursor text


cdef struct Numeral:
    int64_t number
    int size  # zero until it holds one
    uint8_t digits[MOST_DIGITS]


cdef inline uint8_t copy_escape(uint8_t letter) noexcept nogil:
    cdef const char* letters = b"btnvfr"
    cdef const char* found = <const char*>memchr(letters, letter, 6)
    return letter if found == NULL else c'\b' + (found - letters)


@cython.final
cdef class RowChange:
    """Cells point into the input, which the caller keeps alive. No two threads share a RowChange."""

    cdef Stamp stamp
    cdef Buffer out, unescaped
    cdef Cell* before
    cdef Cell* after
    cdef int sent, width, capacity  # a row has the cells that PostgreSQL sent, and then the computed ones
    cdef list results  # keeps alive what the computed cells point to
    cdef bint has_before, moves, is_unlimited
    cdef Numeral numerals[NUMBER_FIELDS + 1]  # the latest of each number field, and of SEQUENCE's first

    def __cinit__(self, Stamp stamp not None):
        self.stamp, self.out, self.unescaped = stamp, Buffer(), Buffer()
        self.results = []

    def __dealloc__(self):
        PyMem_Free(self.before)

    cdef int start(self, int sent, int computed=0) except -1:
        cdef int index, width = sent + computed
        if self.before == NULL or width > self.capacity:
            PyMem_Free(self.before)
            self.before = <Cell*>PyMem_Calloc(2 * width + 1, sizeof(Cell))
            if self.before == NULL:
                raise MemoryError
            self.after = self.before + width
            self.capacity = width
        self.sent, self.width = sent, width
        self.has_before = self.moves = False
        for index in range(sent, width):
            self.before[index].state = self.after[index].state = UNSENT
        return 0

    cdef int read_message(self, uint8_t operation, Cursor message, const uint8_t* in_identity) except -1:
        """An Insert, Update or Delete, from just after its relation."""
        cdef int index
        cdef bint only_identity = peek(&message) == c'K'
        if operation == c'D' or (operation == c'U' and peek(&message) != c'N'):
            expect(&message, c'K' if only_identity else c'O')
            self.read_tuple(&message, self.before)
            self.has_before = True
            for index in range(self.sent if only_identity else 0):
                if not in_identity[index] and self.before[index].state == IS_NULL:
                    self.before[index].state = UNSENT
        if operation != c'D':
            expect(&message, c'N')
            self.read_tuple(&message, self.after)
            for index in range(self.sent if self.has_before else 0):
                if self.after[index].state == UNAVAILABLE and self.before[index].state == HAS_TEXT:
                    self.after[index] = self.before[index]
        return expect_end(&message)

    cdef int read_tuple(self, Cursor* message, Cell* cells) except -1:
        cdef int index
        cdef uint64_t size
        if read_unsigned(message, 2) != <uint64_t>self.sent:
            malformed("a row whose columns are not those of its relation")
        for index in range(self.sent):
            if accept(message, c't'):
                size = read_unsigned(message, 4)
                cells[index] = Cell(HAS_TEXT, cursor_over(take(message, size), size))
            elif accept(message, c'u'):
                cells[index].state = UNAVAILABLE
            else:
                expect(message, c'n')
                cells[index].state = IS_NULL
        return 0

    cdef int read_copy_line(self, Cursor line) except -1 nogil:
        cdef Cursor field
        cdef int index
        if not left(&line) or line.end[-1] != c'\n':
            malformed("a COPY row without its newline")
        line.end -= 1
        self.unescaped.clear()
        cdef bint has_escapes = memchr(line.at, c'\\', left(&line)) != NULL
        if has_escapes:
            self.unescaped.reserve(left(&line))  # cells point into it, so it must not move
        for index in range(self.sent):
            if index and not accept(&line, c'\t'):
                malformed("a COPY row with too few columns")
            field = read_until(&line, c'\t')
            if left(&field) == 2 and accept_word(&field, b"\\N", 2):
                self.after[index].state = IS_NULL
            else:
                if has_escapes:
                    self.unescape(&field)
                self.after[index] = Cell(HAS_TEXT, field)
        return malformed("a COPY row with too many columns") if left(&line) else 0

    cdef int unescape(self, Cursor* field) except -1 nogil:
        cdef Py_ssize_t start = self.unescaped.size
        self.unescaped.put_rest(read_until(field, c'\\'))
        while accept(field, c'\\'):
            self.unescaped.put_byte(copy_escape(read_byte(field)))
            self.unescaped.put_rest(read_until(field, c'\\'))
        field[0] = self.unescaped.between(start, self.unescaped.size)
        return 0

    cdef int point_at(self, Cell* cells, list values, State given, State missing) except -1:
        cdef int index
        for index in range(self.sent):
            value = values[index]
            if value is None:
                cells[index].state = missing
            else:
                cells[index] = Cell(given, cursor_of(value))
        return 0
