# The highest LSN that a stream has published for each key, above which that key's next change is lifted.
#
# A key's changes need not commit in the order of their LSNs. PostgreSQL logs a new row before it waits for
# the row's key, which another transaction can delete meanwhile. And two rows can share a key that is not unique.
#
# The keys of all topics share a fixed number of slots. Each raises two, and reads the lower one. So what it reads
# is never too low, and is too high only if other keys have raised both while its transaction was open.

cdef enum:
    KEY_SLOT_BITS = 16
    KEY_SLOTS = 1 << KEY_SLOT_BITS

cdef uint64_t FNV_BASIS = 0xCBF29CE484222325, FNV_PRIME = 0x100000001B3


cdef uint64_t key_hash(Writer plan, RowChange change, const Cell* row) except? 0:
    """Of the key as Kafka gets it, since several of PostgreSQL's texts can give one key.

    Python's own hash differs in each process, and a replay must not lift a change less than its first run did.
    """
    cdef uint64_t number = FNV_BASIS
    cdef Py_ssize_t index
    (<Template?>plan.layout(Variant.KEY)[0]).write(change, row)
    for index in range(change.out.size):
        number = (number ^ change.out.data[index]) * FNV_PRIME
    change.out.clear()
    return number ^ (number >> 32)


@cython.final
cdef class KeyPositions:
    cdef uint64_t slots[KEY_SLOTS]

    cdef uint64_t note(self, Writer plan, RowChange change, int gives, uint64_t lsn) except? 0:
        """Gives the highest LSN of the change's keys, its own included. A change of key has two."""
        cdef uint64_t key = key_hash(plan, change, change.before if gives == DELETES else change.after)
        cdef uint64_t old_key = key_hash(plan, change, change.before) if gives == DELETES | CREATES else key
        cdef uint64_t highest = max(lsn, self.read(key), self.read(old_key))
        self.raise_to(key, highest)
        self.raise_to(old_key, highest)
        return highest

    cdef inline uint64_t read(self, uint64_t key) noexcept:
        return min(self.slots[key % KEY_SLOTS], self.slots[(key >> KEY_SLOT_BITS) % KEY_SLOTS])

    cdef inline void raise_to(self, uint64_t key, uint64_t lsn) noexcept:
        cdef uint64_t first = key % KEY_SLOTS, second = (key >> KEY_SLOT_BITS) % KEY_SLOTS
        self.slots[first] = max(self.slots[first], lsn)
        self.slots[second] = max(self.slots[second], lsn)
