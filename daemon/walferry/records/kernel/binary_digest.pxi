# Reading an Avro or a Protobuf record for its digest. Each record is read by the schema that its header names.

cdef enum:
    AFTER_FIELD = 1  # of an envelope


@cython.final
cdef class BinaryHasher(RowHasher):
    cdef Py_ssize_t header_size
    cdef object type_for

    def __cinit__(self, dict placeholders not None, *, delete_mark, uint8_t header_size, type_for, **_others):
        cdef int field
        self.header_size, self.type_for = header_size, type_for
        for field, name in enumerate(placeholders):
            if placeholders[name] is not None:
                self.fields[field].placeholder = hash_constant(placeholders[name])
        if delete_mark is not None:
            self.mark = hash_constant(delete_mark[1])

    cdef int read_records(self, Buffer scratch, tuple values, int64_t* digests) except -1:
        cdef tuple types = self.types_of(values)
        cdef Py_ssize_t index
        with nogil:
            for index in range(PyTuple_GET_SIZE(values)):
                if not self.read_record(
                    scratch,
                    <bytes>PyTuple_GET_ITEM(values, index),
                    <WireType>PyTuple_GET_ITEM(types, index),
                    &digests[index],
                ):
                    digests[index] = <int>Digest.UNREADABLE
        return 0

    cdef tuple types_of(self, tuple values):
        cdef dict known = {None: None}
        cdef list types = []
        for value in values:
            header = None if value is None else (<bytes>value)[: self.header_size]
            if header not in known:
                known[header] = self.if_ours(self.type_for(header)) if len(header) == self.header_size else None
            types.append(known[header])
        return tuple(types)

    cdef WireType if_ours(self, WireType record):
        """None unless it is an envelope where we write envelopes, or a flat row where we write those."""
        fields = {} if record is None else {(<WireType>each).name: each for each in record.parts}
        if not self.flat:
            return record if list(fields)[:2] == [b"before", b"after"] else None
        if b"after" in fields and b"source" in fields and b"after" not in self.names:
            if any([(<WireType>each).name == b"version" for each in fields[b"source"].parts]):
                return None
        return record

    cdef bint read_record(self, Buffer scratch, bytes value, WireType record, int64_t* digest) except -1 nogil:
        if value is None or record is None:
            return value is None
        cdef Cursor data = cursor_within(value)
        take(&data, self.header_size)
        if self.flat:
            return self.read_row(scratch, &data, record, digest)
        return self.read_envelope(scratch, &data, record, digest)

    cdef bint read_envelope(self, Buffer scratch, Cursor* data, WireType envelope, int64_t* digest) except -1 nogil:
        cdef Cursor inner
        data = envelope.open_fields(data, &inner)
        cdef Py_ssize_t index = BROKEN_FIELD if data == NULL else envelope.next_field(data, -1)
        while index >= 0:
            if index != AFTER_FIELD:
                if not (<WireType>envelope.part(index)).skip_value(scratch, data):
                    return False
            elif digest[0] != NO_ROW or not self.read_row(scratch, data, <WireType>envelope.part(index), digest):
                return False
            elif envelope.kind == WIRE_RECORD:
                return True  # only in Protobuf can a second row follow, which readers would merge with this one
            index = envelope.next_field(data, index)
        return index == NO_MORE_FIELDS

    cdef bint read_row(self, Buffer scratch, Cursor* data, WireType row, int64_t* digest) except -1 nogil:
        cdef PyObject* branch
        cdef Cursor inner
        if row.kind == WIRE_UNION:
            branch = row.read_branch(data)
            return branch != NULL and self.read_row(scratch, data, <WireType>branch, digest)
        if row.kind == WIRE_NULL:
            return True
        data = row.open_fields(data, &inner)
        return data != NULL and self.read_cells(scratch, data, row, digest)

    cdef bint read_cells(self, Buffer scratch, Cursor* data, WireType row, int64_t* digest) except -1 nogil:
        cdef int64_t hashes[MOST_COLUMNS + 1]  # the last one takes the fields that are no column's
        cdef Py_ssize_t index = row.next_field(data, -1)
        cdef int field = -1
        cdef bint is_deleted = False
        cdef Cursor name
        cdef int64_t value
        memset(hashes, 0, (self.columns + 1) * sizeof(int64_t))
        while index >= 0:
            name = cursor_within((<WireType>row.part(index)).name)
            field = self.find_field(name, field + 1)
            if field < self.columns and hashes[field]:
                return False  # Protobuf's readers would merge the two values of this column
            if not hash_cell(scratch, data, <WireType>row.part(index), &value):
                return False
            self.note_field(hashes, field, hash_of(name.at, left(&name)) if field == self.count else 0, value)
            if self.flat and self.is_delete_mark(field, name):
                is_deleted = value == self.mark
            index = row.next_field(data, index)
        digest[0] = NO_ROW if is_deleted else self.digest_of(hashes)
        return index == NO_MORE_FIELDS


cdef bint hash_cell(Buffer scratch, Cursor* data, WireType cell, int64_t* hashed) except -1 nogil:
    """A null gives zero, as a missing field does."""
    scratch.clear()
    if not cell.put_value(scratch, data):
        return False
    hashed[0] = 0 if scratch.data[0] == WIRE_NULL else hash_of(scratch.data, scratch.size)
    return True


cdef int64_t hash_constant(tuple typed) except? -1:
    wire_type, encoded = typed
    cdef Cursor data = cursor_of(encoded)
    cdef int64_t hashed
    if wire_type is None or not hash_cell(Buffer(), &data, wire_type, &hashed):
        raise ValueError("a placeholder or a delete mark is not of its type")
    return hashed
