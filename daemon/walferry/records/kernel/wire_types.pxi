# Reading Avro and Protobuf by their schemas. A value is put in a form that is the same under each version of
# its schema, so an int that has become a long, or a field that has become optional, makes no difference.

cdef enum WireKind:
    WIRE_NULL, WIRE_BOOLEAN, WIRE_INTEGER, WIRE_FLOAT, WIRE_DOUBLE, WIRE_STRING, WIRE_BYTES
    WIRE_UNION, WIRE_ARRAY, WIRE_RECORD, WIRE_MESSAGE, WIRE_FIRST_MESSAGE, WIRE_WRAPPER
    END_OF_PARTS  # in the form that is hashed


cdef enum:
    NO_MORE_FIELDS = -1
    BROKEN_FIELD = -2

# Each kind by its names in the two formats, with the wire type that Protobuf's tags give it.
cdef dict WIRE_KINDS = {
    **dict.fromkeys(["boolean", "bool"], (WIRE_BOOLEAN, 0)),
    **dict.fromkeys(["int", "long", "int32", "int64"], (WIRE_INTEGER, 0)),
    "float": (WIRE_FLOAT, 5),
    "double": (WIRE_DOUBLE, 1),
    "string": (WIRE_STRING, 2),
    "bytes": (WIRE_BYTES, 2),
    "null": (WIRE_NULL, 0),
    "union": (WIRE_UNION, 0),
    "array": (WIRE_ARRAY, 0),
    "record": (WIRE_RECORD, 0),
    "message": (WIRE_MESSAGE, 2),
    "first message": (WIRE_FIRST_MESSAGE, 2),  # a whole record, which has a zero in place of its length
    "wrapper": (WIRE_WRAPPER, 2),  # the same, around one value that has no fields
}


@cython.final
cdef class WireType:
    cdef Dialect dialect
    cdef WireKind kind
    cdef int64_t tag
    cdef bytes name
    cdef readonly tuple parts  # the fields, the branches of a union, or an array's one type of item

    def __cinit__(self, Dialect dialect, kind, parts=(), *, str name not None="", number=0):
        self.dialect, self.name, self.parts = dialect, name.encode(), tuple([<WireType?>each for each in parts])
        if kind not in WIRE_KINDS or (kind == "array" and len(self.parts) != 1):
            raise ValueError("the record's schema has a type that walferry does not write")
        if not 0 <= number < 1 << 29:
            raise ValueError("the record's schema has a field number that Protobuf does not allow")
        self.kind, wire_type = WIRE_KINDS[kind]
        self.tag = number << 3 | wire_type

    cdef inline PyObject* part(self, Py_ssize_t index) noexcept nogil:
        return PyTuple_GET_ITEM(self.parts, index)

    cdef bint read_integer(self, Cursor* data, int64_t* number) noexcept nogil:
        cdef uint64_t bits = 0
        cdef int shift, byte
        for shift in range(0, 7 * LONGEST_VARINT, 7):
            byte = peek(data)
            if byte < 0:
                break
            data.at += 1
            bits |= <uint64_t>(byte & 0x7F) << shift
            if byte <= 0x7F:
                number[0] = <int64_t>((bits >> 1) ^ (0 - (bits & 1)) if self.dialect == Dialect.AVRO else bits)
                return True
        return False

    cdef bint read_sized(self, Cursor* data, Cursor* contents) noexcept nogil:
        """Bytes that follow their length."""
        cdef int64_t size
        if not (self.read_integer(data, &size) and 0 <= size <= left(data)):
            return False
        contents[0] = cursor_over(data.at, size)
        data.at += size
        return True

    cdef PyObject* read_branch(self, Cursor* data) noexcept nogil:
        """The type that this union's value has, or NULL."""
        cdef int64_t index
        if not (self.read_integer(data, &index) and 0 <= index < PyTuple_GET_SIZE(self.parts)):
            return NULL
        return self.part(index)

    cdef Cursor* open_fields(self, Cursor* data, Cursor* inner) noexcept nogil:
        """Where the fields are read from, or NULL. A message has them within `inner`."""
        if self.kind == WIRE_MESSAGE:
            return inner if self.read_sized(data, inner) else NULL
        return data if self.kind == WIRE_RECORD or (self.kind == WIRE_FIRST_MESSAGE and accept(data, 0)) else NULL

    cdef Py_ssize_t next_field(self, Cursor* data, Py_ssize_t last) noexcept nogil:
        """The index of the field whose value comes now. At the start, `last` is -1."""
        cdef Py_ssize_t step, count = PyTuple_GET_SIZE(self.parts)
        cdef int64_t tag
        if self.kind == WIRE_RECORD:
            return last + 1 if last + 1 < count else NO_MORE_FIELDS
        if not left(data):
            return NO_MORE_FIELDS
        if self.read_integer(data, &tag):
            for step in range(last + 1, last + 1 + count):
                if (<WireType>self.part(step % count)).tag == tag:
                    return step % count
        return BROKEN_FIELD

    cdef bint put_value(self, Buffer out, Cursor* data) except -1 nogil:
        cdef PyObject* branch
        cdef Cursor contents
        cdef int64_t number
        if self.kind == WIRE_UNION:
            branch = self.read_branch(data)
            return branch != NULL and (<WireType>branch).put_value(out, data)
        if self.kind == WIRE_WRAPPER:
            return accept(data, 0) and self.put_wrapped(out, data)
        out.put_byte(WIRE_DOUBLE if self.kind == WIRE_FLOAT else self.kind)
        if self.kind in (WIRE_BOOLEAN, WIRE_INTEGER):
            return self.read_integer(data, &number) and out.put(&number, sizeof(number)) == 0
        if self.kind in (WIRE_STRING, WIRE_BYTES):
            return self.read_sized(data, &contents) and put_sized(out, contents) == 0
        if self.kind in (WIRE_FLOAT, WIRE_DOUBLE):
            return self.put_float(out, data)
        if self.kind == WIRE_ARRAY:
            return self.put_items(out, data)
        return self.kind == WIRE_NULL or self.put_fields(out, self.open_fields(data, &contents))

    cdef bint skip_value(self, Buffer scratch, Cursor* data) except -1 nogil:
        cdef Cursor contents
        scratch.clear()
        return self.read_sized(data, &contents) if self.kind == WIRE_MESSAGE else self.put_value(scratch, data)

    cdef bint put_wrapped(self, Buffer out, Cursor* data) except -1 nogil:
        if not left(data):
            return out.put_byte(WIRE_NULL) == 0
        return self.next_field(data, -1) == 0 and (<WireType>self.part(0)).put_value(out, data) and not left(data)

    cdef bint put_float(self, Buffer out, Cursor* data) except -1 nogil:
        cdef float single
        cdef double number
        if left(data) < (4 if self.kind == WIRE_FLOAT else 8):
            return False
        if self.kind == WIRE_FLOAT:
            memcpy(&single, take(data, 4), 4)
            number = single
        else:
            memcpy(&number, take(data, 8), 8)
        if number != number:
            number = NAN  # which can be written in many ways
        return out.put(&number, sizeof(number)) == 0

    cdef bint put_items(self, Buffer out, Cursor* data) except -1 nogil:
        """Avro has them in blocks, each after its count. A negative count is followed by the block's size."""
        cdef int64_t count, size
        cdef const uint8_t* start
        while self.read_integer(data, &count):
            if count == 0:
                return out.put_byte(END_OF_PARTS) == 0
            if count < 0 and not self.read_integer(data, &size):
                break
            while count:
                start, count = data.at, count + (1 if count < 0 else -1)
                # Items of no bytes would let a short record go on without end.
                if not (<WireType>self.part(0)).put_value(out, data) or data.at == start:
                    return False
        return False

    cdef bint put_fields(self, Buffer out, Cursor* data) except -1 nogil:
        cdef Py_ssize_t index = BROKEN_FIELD if data == NULL else self.next_field(data, -1)
        while index >= 0:
            out.put_byte(WIRE_STRING)
            put_sized(out, cursor_within((<WireType>self.part(index)).name))
            if not (<WireType>self.part(index)).put_value(out, data):
                return False
            index = self.next_field(data, index)
        out.put_byte(END_OF_PARTS)
        return index == NO_MORE_FIELDS


cdef inline int put_sized(Buffer out, Cursor contents) except -1 nogil:
    out.put_varint(left(&contents), Dialect.PROTOBUF)
    return out.put_rest(contents)
