# A converter writes one column's values in one format. It also parses arrays, whose elements have their own.

cpdef enum Kind:
    TEXT
    VERBATIM  # already in the target format
    BOOLEAN
    INTEGER
    FLOAT
    DOUBLE
    DECIMAL
    BYTEA
    MOMENT_TEXT
    ZONED_TEXT
    MOMENT_COUNT
    CLOCK_COUNT
    ARRAY


cdef enum:
    MOST_DIMENSIONS = 6  # PostgreSQL's own limit
    ITEM_TAG = 0x0A  # Protobuf's tag of a message in field 1


@cython.final
cdef class Converter:
    cdef str label
    cdef Kind kind
    cdef Dialect dialect
    cdef int64_t scale
    cdef object prepare
    cdef tuple specials  # each special text, and after it its bytes, or None if it is refused
    cdef Converter element
    cdef uint8_t delimiter
    cdef bint nests, holds_nulls
    cdef bytes element_tag, present, null, unsent, unavailable

    def __cinit__(
        self,
        str label not None,
        Kind kind,
        *,
        Dialect dialect,
        int64_t scale,
        prepare,
        dict specials,
        Converter element,
        uint8_t delimiter,
        bint nests,
        bint holds_nulls,
        bytes element_tag not None,
        bytes present not None,
        bytes null not None,
        bytes unsent not None,
        bytes unavailable not None,
    ):
        if kind == Kind.ARRAY and element is None:
            raise ValueError("an array needs its element's converter")
        if scale < (1 if kind == Kind.MOMENT_COUNT or kind == Kind.CLOCK_COUNT else 0):
            raise ValueError("the scale is out of range")
        self.label, self.kind, self.dialect, self.scale = label, kind, dialect, scale
        self.prepare = prepare
        self.specials = ()
        for text, encoded in (specials or {}).items():
            self.specials += (bytes(text), None if encoded is None else bytes(encoded))
        self.specials = shared(self.specials)
        self.element, self.delimiter, self.nests = element, delimiter, nests
        self.holds_nulls, self.element_tag = holds_nulls, element_tag
        self.present, self.null, self.unsent, self.unavailable = map(shared, (present, null, unsent, unavailable))

    def convert(self, bytes text not None):
        cdef Buffer out = Buffer()
        self.write(out, cursor_of(text))
        return out.contents()

    cdef int write(self, Buffer out, Cursor text) except -1 nogil:
        cdef Py_ssize_t index
        # Few values other than NaN and the infinities end in these letters, so most need no look-up.
        if PyTuple_GET_SIZE(self.specials) and left(&text) and (text.end[-1] == c'N' or text.end[-1] == c'y'):
            for index in range(0, PyTuple_GET_SIZE(self.specials), 2):
                if is_same(text, cursor_within(<bytes>PyTuple_GET_ITEM(self.specials, index))):
                    return self.write_special(out, <bytes>PyTuple_GET_ITEM(self.specials, index + 1))
        return self.write_as_kind(out, text) if self.prepare is None else self.write_prepared(out, text)

    cdef int write_as_kind(self, Buffer out, Cursor text) except -1 nogil:
        cdef Py_ssize_t start = out.size
        if self.dialect == Dialect.AVRO:
            out.put_bytes(self.present)

        if self.kind == Kind.TEXT:
            write_string(out, text, self.dialect)
        elif self.kind == Kind.VERBATIM:
            out.put_rest(text)
        elif self.kind == Kind.BOOLEAN:
            write_boolean(out, text, self.dialect)
        elif self.kind == Kind.INTEGER:
            write_integer(out, text, self.dialect)
        elif self.kind == Kind.FLOAT or self.kind == Kind.DOUBLE:
            write_float(out, text, self.dialect, self.kind == Kind.FLOAT)
        elif self.kind == Kind.DECIMAL:
            write_decimal(out, text, self.dialect, self.scale)
        elif self.kind == Kind.BYTEA:
            write_bytea(out, text, self.dialect)
        elif self.kind == Kind.MOMENT_TEXT or self.kind == Kind.ZONED_TEXT:
            write_moment_text(out, text, self.dialect, self.scale, self.kind == Kind.ZONED_TEXT)
        elif self.kind == Kind.CLOCK_COUNT:
            write_clock_count(out, text, self.dialect, self.scale)
        elif self.kind == Kind.ARRAY:
            if self.write_array(out, text) and not self.holds_nulls:
                out.size = start
                out.put_bytes(self.null)
        elif not write_moment_count(out, text, self.dialect, self.scale):
            self.refuse("a time beyond 64 bits of microseconds", "WALFERRY_TIME_MODE=iso")
        return 0

    cdef int write_prepared(self, Buffer out, Cursor text) except -1 with gil:
        out.took_gil = True
        cdef bytes prepared = self.prepared(text)
        return self.write_as_kind(out, cursor_of(prepared))

    cdef bytes prepared(self, Cursor text):
        try:
            return self.prepare(rest_of(text))
        except ValueError:
            pass  # its message may quote the cell, so it must not become the next error's context
        raise ProtocolError(f"PostgreSQL sent a value for {self.label} that is not of its type's form")

    cdef int write_special(self, Buffer out, bytes encoded) except -1 nogil:
        if encoded is None:
            self.refuse("NaN or an infinity", "WALFERRY_DECIMAL_MODE=string")
        return out.put_bytes(encoded)

    cdef int refuse(self, const char* value, const char* setting) except -1 with gil:
        raise UnpublishableError(
            f"column {self.label} holds {value.decode()}",
            why="The form in which this column is published has no way to say that.",
            fix=f"set {setting.decode()}, or leave the column out with WALFERRY_EXCLUDE_COLUMNS",
            reason="unrepresentable",
        )

    cdef bint write_array(self, Buffer out, Cursor text) except -1 nogil:
        """Like the functions below it, says whether it met a NULL."""
        if peek(&text) == c'[':  # bounds, as in [5:6]={1,2}
            out.lost_bounds = True
            while not accept(&text, c'='):
                if memchr(<const char*>b"[]:-0123456789", read_byte(&text), 14) == NULL:
                    malformed("an array whose bounds are not numbers")
        cdef bint met_null = self.write_dimension(out, &text, 1)
        expect_end(&text)
        return met_null

    cdef bint write_dimension(self, Buffer out, Cursor* text, int depth) except -1 nogil:
        cdef Py_ssize_t start = out.size, count = 0
        cdef bint met_null = False
        if depth > MOST_DIMENSIONS:
            malformed("an array of more than six dimensions")
        if depth > 1 and not self.nests:
            self.refuse("an array of several dimensions", "WALFERRY_ARRAY_MODE=text")
        expect(text, c'{')
        if self.dialect == Dialect.JSON:
            out.put_byte(c'[')
        while not accept(text, c'}'):
            if count:
                expect(text, self.delimiter)
                if self.dialect == Dialect.JSON:
                    out.put_byte(c',')
            if peek(text) == c'{':
                met_null |= self.write_dimension(out, text, depth + 1)
            elif self.dialect == Dialect.PROTOBUF:
                met_null |= self.write_item(out, text)
            else:
                met_null |= self.write_element(out, text)
            count += 1
        if self.dialect == Dialect.PROTOBUF:
            out.insert_length(start, self.dialect)
        elif self.dialect == Dialect.AVRO:
            if count:
                out.insert_varint(start, count, self.dialect)
            out.put_byte(0)
        else:
            out.put_byte(c']')
        return met_null

    cdef bint write_item(self, Buffer out, Cursor* text) except -1 nogil:
        """A repeated field cannot hold a null, so an element that may be one lies in a message of its own."""
        if PyBytes_GET_SIZE(self.element.null):  # a stand-in, since the element is required
            out.put_bytes(self.element_tag)
            return self.write_element(out, text)
        out.put_byte(ITEM_TAG)
        cdef Py_ssize_t start = out.size
        out.put_bytes(self.element_tag)
        cdef Py_ssize_t after_tag = out.size
        cdef bint is_null = self.write_element(out, text)
        if out.size == after_tag:
            out.size = start
        out.insert_length(start, self.dialect)
        return is_null

    cdef bint write_element(self, Buffer out, Cursor* text) except -1 nogil:
        if accept(text, c'"'):
            self.write_quoted_element(out, text)
            return False
        cdef Cursor element = text[0]
        while peek(text) != self.delimiter and peek(text) != c'}':
            read_byte(text)
        element.end = text.at
        if left(&element) == 4 and accept_word(&element, b"NULL", 4):
            out.put_bytes(self.element.null)
            return True
        self.element.write(out, element)
        return False

    cdef int write_quoted_element(self, Buffer out, Cursor* text) except -1 nogil:
        cdef Cursor element = text[0]
        cdef bint escaped = False
        while peek(text) != c'"':
            escaped |= accept(text, c'\\')
            read_byte(text)
        element.end = text.at
        expect(text, c'"')
        return self.write_escaped_element(out, element) if escaped else self.element.write(out, element)

    cdef int write_escaped_element(self, Buffer out, Cursor element) except -1 with gil:
        cdef Buffer unescaped = Buffer()
        out.took_gil = True
        while left(&element):
            accept(&element, c'\\')
            unescaped.put_byte(read_byte(&element))
        return self.element.write(out, unescaped.between(0, unescaped.size))
