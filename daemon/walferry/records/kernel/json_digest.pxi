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


cdef inline Cursor read_word(Cursor* json, bint* has_float_mark) noexcept nogil:
    """A number, true, false or null."""
    cdef Cursor rest = json[0]  # a copy stays in registers
    read_digit_run(&rest)
    while c'a' <= peek(&rest) <= c'z' or peek(&rest) in (c'-', c'+', c'.', c'E'):
        has_float_mark[0] |= peek(&rest) in (c'.', c'E', c'e')
        rest.at += 1
        read_digit_run(&rest)
    cdef Cursor word = Cursor(json.at, rest.at)
    json.at = rest.at
    return word


cdef bint put_word(Buffer out, Cursor* json, bint exact_numbers) except -1 nogil:
    cdef bint is_float = False
    cdef Cursor word = read_word(json, &is_float)
    cdef double number
    if is_float and peek(&word) <= c'9' and not exact_numbers and left(&word) <= FLOAT_LENGTH:
        number = float_of(word, False)
        out.put_byte(c'.')
        out.put(&number, sizeof(double))
    else:
        out.put_rest(word)
    return left(&word) > 0


cdef inline bint is_punctuation(int token, Py_ssize_t depth) noexcept nogil:
    """Outside any array or object, only an opening bracket belongs to a value."""
    return token in (c'{', c'[') or (depth and token in (c'}', c']', c',', c':'))


cdef inline int nesting_of(int token) noexcept nogil:
    return (token in (c'{', c'[')) - (token in (c'}', c']'))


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
        elif is_punctuation(token, depth):
            depth += nesting_of(token)
            out.put_byte(read_byte(json))
        elif not put_word(out, json, exact_numbers):
            return False
        if not depth:
            return True


cdef bint skip_value(Buffer scratch, Cursor* json) except -1 nogil:
    """It takes what `put_value` takes, and is faster since it copies nothing."""
    cdef Cursor word, rest = json[0]
    cdef Py_ssize_t depth = 0
    cdef bint is_float = False
    cdef int token
    scratch.clear()
    while True:
        token = peek_token(&rest)
        if accept(&rest, c'"'):
            read_plain_run(&rest)
            if not accept(&rest, c'"'):
                json[0] = rest
                if not put_string(scratch, json):
                    return False
                rest = json[0]
        elif is_punctuation(token, depth):
            depth += nesting_of(token)
            rest.at += 1
        else:
            word = read_word(&rest, &is_float)
            if not left(&word):
                return False
        if not depth:
            json[0] = rest
            return True


cdef bint hash_json(Buffer scratch, Cursor* json, bint exact_numbers, int64_t* hashed) except -1 nogil:
    """A null gives zero, as a missing field does."""
    scratch.clear()
    if not put_value(scratch, json, exact_numbers):
        return False
    hashed[0] = 0 if holds(scratch, b"null", 4) else hash_of(scratch.data, scratch.size)
    return True


def json_hash(bytes text not None, *, bint exact_numbers):
    cdef Cursor json = cursor_of(text)
    cdef int64_t hashed
    if not hash_json(Buffer(), &json, exact_numbers, &hashed):
        raise ValueError("a placeholder or a delete mark is not JSON")
    return hashed


cdef inline bint read_name(Buffer name, Cursor* json, bint is_first) except -1 nogil:
    """All that precedes the value of an object's member."""
    name.clear()
    if not (is_first or accept_token(json, c',')):
        return False
    return accept_token(json, c'"') and put_string(name, json) and accept_token(json, c':')


@cython.final
cdef class JsonHasher(RowHasher):
    cdef bint has_schema, exact_numbers

    def __cinit__(self, shape, *, bint has_schema, bint exact_numbers):
        self.has_schema, self.exact_numbers = has_schema, exact_numbers

    cdef bint read_record(self, Buffer scratch, Cursor json, PyObject* kind, int64_t* hashes) except -1 nogil:
        if not self.find_payload(&json):
            return False
        if self.shape.is_envelope:
            return self.read_envelope(scratch, &json, hashes)
        return (
            self.read_field(scratch, &json, self.shape.root, hashes)
            and (not self.has_schema or accept_token(&json, c'}'))
            and peek_token(&json) < 0
        )

    cdef bint find_payload(self, Cursor* json) noexcept nogil:
        cdef Cursor ahead = json[0]
        if not self.has_schema:
            return not accept_word(&ahead, b'{"schema":{"type":"struct","fields":[', 37)
        json.at = <const uint8_t*>memmem(json.at, left(json), b',"payload":', 11)
        return json.at != NULL and accept_word(&ahead, b'{"schema":', 10) and accept_word(json, b',"payload":', 11)

    cdef bint read_envelope(self, Buffer scratch, Cursor* json, int64_t* hashes) except -1 nogil:
        """It stops after the rows, which are less than half of most envelopes."""
        hashes[self.shape.root.slot] = SOME_STRUCT
        return (
            accept_word(json, b'{"before":', 10)
            and skip_value(scratch, json)
            and accept_word(json, b',"after":', 9)
            and self.read_field(scratch, json, self.after, hashes)
            and accept_word(json, b',"source":{"version":', 21)
        )

    cdef bint read_field(self, Buffer scratch, Cursor* json, KnownField field, int64_t* hashes) except -1 nogil:
        if field.is_ignored:
            return skip_value(scratch, json)
        if hashes[field.slot]:
            return False
        if not field.is_struct():
            return hash_json(scratch, json, self.exact_numbers, &hashes[field.slot])
        if not accept_token(json, c'{'):
            return accept_word(json, b"null", 4)
        hashes[field.slot] = SOME_STRUCT
        return self.read_members(scratch, json, field, hashes)

    cdef bint read_members(self, Buffer scratch, Cursor* json, KnownField owner, int64_t* hashes) except -1 nogil:
        cdef Py_ssize_t likeliest = 0
        cdef bint is_first = True, has_after = False, has_source = False
        cdef PyObject* known
        cdef Cursor ahead
        while not accept_token(json, c'}'):
            if not read_name(scratch, json, is_first):
                return False
            is_first, ahead = False, json[0]
            known = owner.find(scratch.between(0, scratch.size), &likeliest)
            has_after |= known == NULL and holds(scratch, b"after", 5)
            has_source |= holds(scratch, b"source", 6) and accept_word(&ahead, b'{"version":', 11)
            if known != NULL:
                if not self.read_field(scratch, json, <KnownField>known, hashes):
                    return False
            elif not self.read_unknown(scratch, json, owner, hashes):
                return False
        # An envelope is no flat row.
        return not (has_after and has_source and owner is self.shape.root and owner.holds_columns)

    cdef bint read_unknown(self, Buffer scratch, Cursor* json, KnownField owner, int64_t* hashes) except -1 nogil:
        """`scratch` has the field's name."""
        if not owner.holds_columns:
            return skip_value(scratch, json)
        cdef int64_t value, name = hash_of(scratch.data, scratch.size)
        if not hash_json(scratch, json, self.exact_numbers, &value):
            return False
        self.shape.add_unknown(hashes, name, value)
        return True
