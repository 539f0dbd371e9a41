# The digest of the row in a record, by which a topic is compared with its table.
#
# Each field's value is written in a form that depends only on what it means, and that form is hashed. The
# digest is the hash of those hashes, in the order of today's columns. So the order of a record's fields,
# and whether a null is written or left out, make no difference. A value in a field that today's records lack,
# such as a dropped column's, does.
#
# Steps can put the columns anywhere in a record. So a hasher has a tree of the fields that matter, and a
# format's reader only follows it, and leaves each field's hash in that field's slot.
#
# A record comes from a topic and may be anything, so the readers say False for bytes that they cannot read.

cdef extern from "Python.h" nogil:
    ctypedef struct PyHash_FuncDef:
        Py_hash_t (*hash)(const void* data, Py_ssize_t size) noexcept nogil
    PyHash_FuncDef* PyHash_GetFuncDef()


cpdef enum Digest:
    """The digests that are no hash of a row's values."""
    PRESENT  # a row with a placeholder in it, which equals any row
    UNREADABLE  # a record in another format


cdef enum:
    NO_ROW = 2  # which Python sees as None
    SOME_STRUCT = 1  # in the slot of a struct that is not null


cdef inline int64_t hash_of(const void* data, Py_ssize_t size) noexcept nogil:
    """Python's own keyed hash of bytes, kept clear of the digests with a meaning of their own."""
    cdef int64_t number = PyHash_GetFuncDef().hash(data, size)
    return ~number if 0 <= number <= NO_ROW else number


cdef inline bint holds(Buffer buffer, const char* word, Py_ssize_t size) noexcept nogil:
    return buffer.size == size and memcmp(buffer.data, word, size) == 0


@cython.final
cdef class KnownField:
    """The whole value, or a field in it. It is a struct if it has `parts`."""

    cdef bytes name
    cdef tuple parts
    cdef Py_ssize_t slot
    cdef int64_t placeholder  # its hash, or zero if it has none
    cdef bint holds_columns  # so that its unknown fields belong to the row
    cdef bint is_ignored  # it lies beside a column, and says nothing of the row

    def __cinit__(self, bytes name not None, Py_ssize_t slot):
        self.name, self.parts, self.slot = name, (), slot

    cdef inline bint is_struct(self) noexcept nogil:
        return PyTuple_GET_SIZE(self.parts) > 0

    cdef PyObject* find(self, Cursor name, Py_ssize_t* likeliest) noexcept nogil:
        """Its part of this name, or NULL. It moves `likeliest` on to the part after that one."""
        cdef Py_ssize_t step, index, count = PyTuple_GET_SIZE(self.parts)
        cdef PyObject* part
        for step in range(likeliest[0], likeliest[0] + count):
            index = step if step < count else step - count
            part = PyTuple_GET_ITEM(self.parts, index)
            if is_same(name, cursor_within((<KnownField>part).name)):
                likeliest[0] = index + 1
                return part
        return NULL


@cython.final
cdef class RowShape:
    """The first slots are the columns', and the next has the sum of the row's unknown fields."""

    cdef KnownField root, mark_field
    cdef tuple columns, delete_gaps
    cdef int64_t mark
    cdef Py_ssize_t slots
    cdef bint is_envelope

    def __cinit__(self, dict placeholders not None, *, known, tuple delete_mark, delete_gaps, bint is_envelope):
        cdef dict fields = {}
        slots = {path: slot for slot, path in enumerate(placeholders)}
        self.slots, self.is_envelope = len(placeholders) + 1, is_envelope
        needed = [(), *placeholders, *delete_gaps]
        if delete_mark is not None:
            needed.append(delete_mark[0])
        for path in (*known, *needed):
            self.add(path, fields, slots)
        for path in set(known).difference(needed):
            (<KnownField>fields[path]).is_ignored = not (<KnownField>fields[path]).is_struct()
        for path, placeholder in placeholders.items():
            (<KnownField>fields[path]).placeholder = placeholder
            if path:
                (<KnownField>fields[path[:-1]]).holds_columns = True
        self.root = fields[()]
        self.columns = tuple([fields[path] for path in placeholders])
        self.delete_gaps = tuple([fields[path] for path in delete_gaps])
        if delete_mark is not None:
            self.mark_field, self.mark = fields[delete_mark[0]], delete_mark[1]

    cdef KnownField add(self, tuple path, dict fields, dict column_slots):
        cdef KnownField parent
        if path not in fields:
            fields[path] = KnownField(path[-1].encode() if path else b"", column_slots.get(path, self.slots))
            self.slots += path not in column_slots
            if path:
                parent = self.add(path[:-1], fields, column_slots)
                parent.parts += (fields[path],)
        return fields[path]

    cdef inline void add_unknown(self, int64_t* hashes, int64_t name, int64_t value) noexcept nogil:
        cdef int64_t pair[2]
        cdef int64_t* total = hashes + PyTuple_GET_SIZE(self.columns)
        if value:
            pair[0], pair[1] = name, value
            total[0] = <int64_t>(<uint64_t>total[0] + <uint64_t>hash_of(pair, sizeof(pair)))

    cdef int64_t digest_of(self, const int64_t* hashes) noexcept nogil:
        """`hashes` has each slot's, which is zero for a null."""
        cdef Py_ssize_t slot, count = PyTuple_GET_SIZE(self.columns)
        if self.is_delete(hashes):
            return NO_ROW
        for slot in range(count):
            if hashes[slot] and hashes[slot] == (<KnownField>PyTuple_GET_ITEM(self.columns, slot)).placeholder:
                return <int>Digest.PRESENT
        return hash_of(hashes, (count + 1) * sizeof(int64_t))

    cdef bint is_delete(self, const int64_t* hashes) noexcept nogil:
        cdef Py_ssize_t index, gaps = PyTuple_GET_SIZE(self.delete_gaps)
        if self.root.is_struct() and not hashes[self.root.slot]:
            return True
        if self.mark_field is not None and hashes[self.mark_field.slot] == self.mark:
            return True
        for index in range(gaps):
            if hashes[(<KnownField>PyTuple_GET_ITEM(self.delete_gaps, index)).slot]:
                return False
        return gaps > 0


cdef class RowHasher:
    cdef RowShape shape
    cdef KnownField after  # None unless the value has a field of that name

    def __cinit__(self, RowShape shape not None, **_others):
        cdef Py_ssize_t first = 0
        cdef PyObject* after = shape.root.find(cursor_within(b"after"), &first)
        if shape.is_envelope and after == NULL:
            raise ValueError("an envelope has its row in `after`")
        self.shape, self.after = shape, None if after == NULL else <KnownField>after

    def digests(self, values):
        cdef tuple kept = tuple(values)
        cdef Py_ssize_t index, count = len(kept)
        for value in kept:
            if value is not None and type(value) is not bytes:
                raise TypeError("expected bytes")
        cdef tuple types = self.types_of(kept)
        cdef Buffer scratch = Buffer(), numbers = Buffer()
        cdef int64_t* digests = <int64_t*>numbers.extend((count + self.shape.slots) * sizeof(int64_t))
        with nogil:
            for index in range(count):
                digests[index] = self.digest(
                    scratch, <bytes>PyTuple_GET_ITEM(kept, index), PyTuple_GET_ITEM(types, index), digests + count
                )
        return [None if digests[index] == NO_ROW else digests[index] for index in range(count)]

    cdef int64_t digest(self, Buffer scratch, bytes value, PyObject* kind, int64_t* hashes) except? -1 nogil:
        if value is None:
            return NO_ROW
        memset(hashes, 0, self.shape.slots * sizeof(int64_t))
        if not self.read_record(scratch, cursor_within(value), kind, hashes):
            return <int>Digest.UNREADABLE
        return self.shape.digest_of(hashes)

    cdef tuple types_of(self, tuple values):
        """What `read_record` needs to know of each record, and cannot find out without the GIL."""
        return (None,) * len(values)

    cdef bint read_record(self, Buffer scratch, Cursor data, PyObject* kind, int64_t* hashes) except -1 nogil:
        """Fills the slots. A known field that comes twice makes it unreadable, as readers differ on that."""
        raise NotImplementedError
