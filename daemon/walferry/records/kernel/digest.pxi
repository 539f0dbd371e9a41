# The digest of the row in a record, by which a topic is compared with its table.
#
# Each field's value is written in a form that depends only on what it means, and that form is hashed. The
# digest is the hash of those hashes, in the order of today's columns. So the order of a record's fields,
# and whether a null is written or left out, make no difference. A value in a field that today's records lack,
# such as a dropped column's, does.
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


cdef inline int64_t hash_of(const void* data, Py_ssize_t size) noexcept nogil:
    """Python's own keyed hash of bytes, kept clear of the digests with a meaning of their own."""
    cdef int64_t number = PyHash_GetFuncDef().hash(data, size)
    return ~number if 0 <= number <= NO_ROW else number


cdef inline bint holds(Buffer buffer, const char* word, Py_ssize_t size) noexcept nogil:
    return buffer.size == size and memcmp(buffer.data, word, size) == 0


cdef struct RowField:
    Cursor name
    int64_t placeholder  # its hash, or zero if the field has none


cdef class RowHasher:
    cdef RowField* fields
    cdef int columns, count  # the fields after the columns are known, and ignored
    cdef tuple names  # keeps alive what the fields point to
    cdef bytes mark_name  # of the field that shows a deleted flat row, or None
    cdef int64_t mark  # the hash of the value by which it shows that
    cdef bint flat

    def __cinit__(self, dict placeholders not None, *, tuple ignored not None, bint flat, tuple delete_mark, **_others):
        self.flat, self.names = flat, (*placeholders, *ignored)
        self.columns = len(placeholders)
        self.mark_name = None if delete_mark is None else delete_mark[0]
        if self.columns > MOST_COLUMNS:
            raise ValueError("the row has too many fields")
        self.fields = <RowField*>PyMem_Calloc(len(self.names) + 1, sizeof(RowField))
        if self.fields == NULL:
            raise MemoryError
        for name in self.names:
            self.fields[self.count].name = cursor_of(name)
            self.count += 1

    def __dealloc__(self):
        PyMem_Free(self.fields)

    def digests(self, values):
        cdef tuple kept = tuple(values)
        cdef Py_ssize_t index
        cdef Buffer results = Buffer()
        cdef int64_t* digests = <int64_t*>results.extend(len(kept) * sizeof(int64_t))
        for index, value in enumerate(kept):
            if value is not None and type(value) is not bytes:
                raise TypeError("expected bytes")
            digests[index] = NO_ROW
        self.read_records(Buffer(), kept, digests)
        return [None if digests[index] == NO_ROW else digests[index] for index in range(len(kept))]

    cdef int read_records(self, Buffer scratch, tuple values, int64_t* digests) except -1:
        """Sets the digest of each record that has a row or is unreadable."""
        raise NotImplementedError

    cdef int find_field(self, Cursor name, int likeliest) noexcept nogil:
        """Its index, or `count` if the row has none of this name."""
        cdef int step, index
        for step in range(self.count):
            index = (likeliest + step) % self.count
            if is_same(name, self.fields[index].name):
                return index
        return self.count

    cdef bint is_delete_mark(self, int field, Cursor name) noexcept nogil:
        return field >= self.columns and self.mark_name is not None and is_same(name, cursor_within(self.mark_name))

    cdef inline void note_field(self, int64_t* hashes, int field, int64_t name, int64_t value) noexcept nogil:
        """After the columns, `hashes` has the sum of the unknown fields, each with the hash of its `name`."""
        cdef int64_t pair[2]
        if field < self.columns:
            hashes[field] = value
        elif field == self.count and value:
            pair[0], pair[1] = name, value
            hashes[self.columns] = <int64_t>(<uint64_t>hashes[self.columns] + <uint64_t>hash_of(pair, sizeof(pair)))

    cdef int64_t digest_of(self, const int64_t* hashes) noexcept nogil:
        """`hashes` has that of each column, or zero for a null."""
        cdef int field
        for field in range(self.columns):
            if hashes[field] and hashes[field] == self.fields[field].placeholder:
                return <int>Digest.PRESENT
        return hash_of(hashes, (self.columns + 1) * sizeof(int64_t))
