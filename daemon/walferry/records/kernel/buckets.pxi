# Keys and their digests, dealt into buckets by some bits of each key's hash, and packed to be stored on disk.

cdef struct BucketEntry:  # the key's bytes follow it
    int64_t digest
    uint32_t key_size
    bint has_row


@cython.final
cdef class BucketBuffers:
    cdef list buffers
    cdef int shift
    cdef readonly Py_ssize_t size

    def __cinit__(self, int bits, int shift):
        self.buffers, self.shift = [None] * (1 << bits), shift

    def add(self, keys, digests):
        cdef BucketEntry entry
        cdef Py_ssize_t number
        cdef Buffer bucket
        for key, digest in zip(keys, digests, strict=True):
            number = <Py_hash_t>hash(key) >> self.shift & len(self.buffers) - 1
            if self.buffers[number] is None:
                self.buffers[number] = Buffer()
            bucket, entry = self.buffers[number], BucketEntry(digest or 0, len(key), digest is not None)
            bucket.put(&entry, sizeof(BucketEntry))
            bucket.put_rest(cursor_of(key))
            self.size += sizeof(BucketEntry) + entry.key_size

    def take(self):
        cdef Buffer bucket
        for number in range(len(self.buffers)):
            bucket, self.buffers[number] = self.buffers[number], None
            if bucket is not None:
                self.size -= bucket.size
                yield number, bucket.contents()


def unpack_bucket(bytes packed not None):
    cdef Cursor rest = cursor_of(packed)
    cdef BucketEntry entry
    cdef dict digests = {}
    while left(&rest):
        memcpy(&entry, take(&rest, sizeof(BucketEntry)), sizeof(BucketEntry))
        key = PyBytes_FromStringAndSize(<const char*>take(&rest, entry.key_size), entry.key_size)
        digests[key] = <object>entry.digest if entry.has_row else None
    return digests
