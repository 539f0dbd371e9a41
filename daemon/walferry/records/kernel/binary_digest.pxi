# Reading an Avro or a Protobuf record for its digest. Each record is read by the schema that its header names.

@cython.final
cdef class BinaryHasher(RowHasher):
    cdef Py_ssize_t header_size
    cdef object type_for

    def __cinit__(self, shape, *, uint8_t header_size, type_for):
        self.header_size, self.type_for = header_size, type_for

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
        if self.shape.is_envelope:
            return record if list(fields)[:2] == [b"before", b"after"] else None
        if self.shape.root.holds_columns and self.after is None and b"after" in fields and b"source" in fields:
            if any([(<WireType>each).name == b"version" for each in fields[b"source"].parts]):
                return None
        return record

    cdef bint read_record(self, Buffer scratch, Cursor data, PyObject* kind, int64_t* hashes) except -1 nogil:
        if <object>kind is None:
            return False
        take(&data, self.header_size)
        return self.read_field(scratch, &data, <WireType>kind, self.shape.root, hashes)

    cdef bint read_field(
        self, Buffer scratch, Cursor* data, WireType written, KnownField field, int64_t* hashes
    ) except -1 nogil:
        cdef PyObject* branch
        cdef Cursor inner
        if field.is_ignored:
            return written.skip_value(scratch, data)
        if hashes[field.slot]:
            return False
        if not field.is_struct():
            return hash_cell(scratch, data, written, &hashes[field.slot])
        if written.kind == WIRE_UNION:
            branch = written.read_branch(data)
            return branch != NULL and self.read_field(scratch, data, <WireType>branch, field, hashes)
        if written.kind == WIRE_NULL:
            return True
        hashes[field.slot] = SOME_STRUCT
        data = written.open_fields(data, &inner)
        return data != NULL and self.read_members(scratch, data, written, field, hashes)

    cdef bint read_members(
        self, Buffer scratch, Cursor* data, WireType written, KnownField owner, int64_t* hashes
    ) except -1 nogil:
        cdef Py_ssize_t likeliest = 0, index = written.next_field(data, -1)
        cdef PyObject* known
        while index >= 0:
            known = owner.find(cursor_within((<WireType>written.part(index)).name), &likeliest)
            if known == NULL:
                if not self.read_unknown(scratch, data, <WireType>written.part(index), owner, hashes):
                    return False
            elif not self.read_field(scratch, data, <WireType>written.part(index), <KnownField>known, hashes):
                return False
            elif self.shape.is_envelope and <KnownField>known is self.after and written.kind == WIRE_RECORD:
                return True  # only in Protobuf can a second row follow
            index = written.next_field(data, index)
        return index == NO_MORE_FIELDS

    cdef bint read_unknown(
        self, Buffer scratch, Cursor* data, WireType written, KnownField owner, int64_t* hashes
    ) except -1 nogil:
        cdef Cursor name = cursor_within(written.name)
        cdef int64_t value
        if not owner.holds_columns:
            return written.skip_value(scratch, data)
        if not hash_cell(scratch, data, written, &value):
            return False
        self.shape.add_unknown(hashes, hash_of(name.at, left(&name)), value)
        return True


cdef bint hash_cell(Buffer scratch, Cursor* data, WireType cell, int64_t* hashed) except -1 nogil:
    """A null gives zero, as a missing field does."""
    scratch.clear()
    if not cell.put_value(scratch, data):
        return False
    hashed[0] = 0 if scratch.data[0] == WIRE_NULL else hash_of(scratch.data, scratch.size)
    return True


def binary_hash(WireType wire_type not None, bytes encoded not None):
    cdef Cursor data = cursor_of(encoded)
    cdef int64_t hashed
    if not hash_cell(Buffer(), &data, wire_type, &hashed):
        raise ValueError("a placeholder or a delete mark is not of its type")
    return hashed
