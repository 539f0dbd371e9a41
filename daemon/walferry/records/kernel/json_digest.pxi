# Reading a JSON record for its digest. White space, escapes and the digits of a float make no difference.

cdef extern from "string.h" nogil:
    void* memmem(const void* data, size_t size, const void* word, size_t word_size)


cdef enum:
    END_OF_STRING = 0xFF  # no UTF-8 has this byte


cdef inline int peek_token(Cursor* json) noexcept nogil:
    while peek(json) in (c' ', c'\t', c'\n', c'\r'):
        json.at += 1
    return peek(json)


cdef inline bint accept_token(Cursor* json, uint8_t byte) noexcept nogil:
    return peek_token(json) == byte and accept(json, byte)


cdef int read_code_unit(Cursor* json) noexcept nogil:
    """The four digits after a backslash and a u, or -1."""
    cdef int index, code = 0
    for index in range(4):
        if peek(json) < c'0' or NIBBLES[peek(json) | 0x20] > 0xF:
            return -1
        code = code << 4 | NIBBLES[peek(json) | 0x20]
        json.at += 1
    return code


cdef bint put_unescaped(Buffer out, Cursor* json) except -1 nogil:
    """The character that follows a backslash, as UTF-8."""
    cdef int code = peek(json), low
    if not accept(json, c'u'):
        return code >= 0 and out.put_byte(copy_escape(read_byte(json))) == 0
    code = read_code_unit(json)
    cdef Cursor ahead = json[0]
    if 0xD800 <= code < 0xDC00 and accept_word(&ahead, b"\\u", 2):
        low = read_code_unit(&ahead)
        if 0xDC00 <= low < 0xE000:
            code, json[0] = 0x10000 + (code - 0xD800 << 10) + low - 0xDC00, ahead
    cdef int following = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    out.put_byte(<uint8_t>((0xFF80 >> following if following else 0) | code >> 6 * following))
    while following:
        following -= 1
        out.put_byte(0x80 | code >> 6 * following & 0x3F)
    return code >= 0


cdef bint put_string(Buffer out, Cursor* json) except -1 nogil:
    """From just after its opening quote."""
    while True:
        out.put_rest(read_plain_run(json))
        if accept(json, c'"'):
            return True
        if not accept(json, c'\\'):
            if peek(json) < 0x80:
                return False
            out.put_byte(read_byte(json))
        elif not put_unescaped(out, json):
            return False


cdef bint put_word(Buffer out, Cursor* json, bint exact_numbers) except -1 nogil:
    """A number, true, false or null."""
    cdef Cursor word = json[0]
    cdef bint is_float = False
    cdef double number
    while at_digit(json) or c'a' <= peek(json) <= c'z' or peek(json) in (c'-', c'+', c'.', c'E'):
        is_float |= peek(json) in (c'.', c'E', c'e')
        json.at += 1
    word.end = json.at
    if is_float and peek(&word) <= c'9' and not exact_numbers and left(&word) <= FLOAT_LENGTH:
        number = float_of(word, False)
        out.put_byte(c'.')
        out.put(&number, sizeof(double))
    else:
        out.put_rest(word)
    return left(&word) > 0


cdef bint put_value(Buffer out, Cursor* json, bint exact_numbers) except -1 nogil:
    """One value, in a form that is the same however it was spelt. Any depth of nesting will do."""
    cdef Py_ssize_t depth = 0
    cdef int token
    while True:
        token = peek_token(json)
        if token == c'"':
            out.put_byte(read_byte(json))
            if not put_string(out, json):
                return False
            out.put_byte(END_OF_STRING)
        elif token in (c'{', c'[') or (depth and token in (c'}', c']', c',', c':')):
            depth += (token in (c'{', c'[')) - (token in (c'}', c']'))
            out.put_byte(read_byte(json))
        elif not put_word(out, json, exact_numbers):
            return False
        if not depth:
            return True


cdef struct Members:  # what an object has beside the row's fields
    bint after, source, delete_mark


@cython.final
cdef class JsonHasher(RowHasher):
    cdef bint has_schema, exact_numbers

    def __cinit__(self, dict placeholders not None, *, delete_mark, bint has_schema, bint exact_numbers, **_others):
        cdef int field
        self.has_schema, self.exact_numbers = has_schema, exact_numbers
        for field, name in enumerate(placeholders):
            if placeholders[name] is not None:
                self.fields[field].placeholder = self.hash_constant(placeholders[name])
        if delete_mark is not None:
            self.mark = self.hash_constant(delete_mark[1])

    cdef int64_t hash_constant(self, bytes text) except? -1:
        cdef Cursor json = cursor_of(text)
        cdef int64_t hashed
        if not self.hash_value(Buffer(), &json, &hashed):
            raise ValueError("a placeholder or a delete mark is not JSON")
        return hashed

    cdef int read_records(self, Buffer scratch, tuple values, int64_t* digests) except -1:
        cdef Py_ssize_t index
        with nogil:
            for index in range(PyTuple_GET_SIZE(values)):
                self.read_record(scratch, <bytes>PyTuple_GET_ITEM(values, index), &digests[index])
        return 0

    cdef int read_record(self, Buffer scratch, bytes value, int64_t* digest) except -1 nogil:
        cdef Cursor json
        if value is not None:
            json = cursor_within(value)
            if not (self.find_payload(&json) and self.read_payload(scratch, &json, digest)):
                digest[0] = <int>Digest.UNREADABLE
        return 0

    cdef bint find_payload(self, Cursor* json) noexcept nogil:
        cdef Cursor ahead = json[0]
        if not self.has_schema:
            return not accept_word(&ahead, b'{"schema":{"type":"struct","fields":[', 37)
        json.at = <const uint8_t*>memmem(json.at, left(json), b',"payload":', 11)
        return json.at != NULL and accept_word(&ahead, b'{"schema":', 10) and accept_word(json, b',"payload":', 11)

    cdef bint read_payload(self, Buffer scratch, Cursor* json, int64_t* digest) except -1 nogil:
        cdef Members others = Members(False, False, False)
        if self.flat:
            if not self.read_row(scratch, json, digest, &others) or (others.after and others.source):
                return False
            digest[0] = NO_ROW if others.delete_mark else digest[0]
            return (not self.has_schema or accept_token(json, c'}')) and peek_token(json) < 0
        scratch.clear()
        return (
            accept_word(json, b'{"before":', 10)
            and put_value(scratch, json, True)
            and accept_word(json, b',"after":', 9)
            and self.read_row(scratch, json, digest, &others)
            and accept_word(json, b',"source":{"version":', 21)
        )

    cdef bint read_row(self, Buffer scratch, Cursor* json, int64_t* digest, Members* others) except -1 nogil:
        cdef int64_t hashes[MOST_COLUMNS + 1]  # the last one takes the fields that are no column's
        cdef int field = -1
        cdef bint is_mark
        cdef int64_t name, value
        cdef Cursor ahead
        if accept_word(json, b"null", 4):
            return True
        if not accept_token(json, c'{'):
            return False
        memset(hashes, 0, (self.columns + 1) * sizeof(int64_t))
        while not accept_token(json, c'}'):
            scratch.clear()
            if (field >= 0 and not accept_token(json, c',')) or not accept_token(json, c'"'):
                return False
            if not (put_string(scratch, json) and accept_token(json, c':')):
                return False
            field = self.find_field(scratch.between(0, scratch.size), field + 1)
            others.after |= field == self.count and holds(scratch, b"after", 5)
            ahead = json[0]
            others.source |= holds(scratch, b"source", 6) and accept_word(&ahead, b'{"version":', 11)
            is_mark = self.is_delete_mark(field, scratch.between(0, scratch.size))
            name = hash_of(scratch.data, scratch.size) if field == self.count else 0
            if not self.hash_value(scratch, json, &value):
                return False
            self.note_field(hashes, field, name, value)
            others.delete_mark |= is_mark and value == self.mark
        digest[0] = self.digest_of(hashes)
        return True

    cdef bint hash_value(self, Buffer scratch, Cursor* json, int64_t* hashed) except -1 nogil:
        """A null gives zero, as a missing field does."""
        scratch.clear()
        if not put_value(scratch, json, self.exact_numbers):
            return False
        hashed[0] = 0 if holds(scratch, b"null", 4) else hash_of(scratch.data, scratch.size)
        return True
