# The frames of a transaction that protocol 2 streams, packed as protocol 1 has them, to be stored on disk.
# Each is its size and then its bytes.

def pack_frames(list frames not None, Py_ssize_t start):
    cdef Buffer packed = Buffer()
    cdef Py_buffer view
    cdef int64_t xid = NO_NUMBER
    cdef Py_ssize_t end = start
    while end < len(frames):
        PyObject_GetBuffer(frames[end], &view, PyBUF_SIMPLE)
        try:
            if end == start:
                xid = xid_of(cursor_over(view.buf, view.len))
            elif not is_row_of(cursor_over(view.buf, view.len), xid):
                break
            put_without_xid(packed, cursor_over(view.buf, view.len))
        finally:
            PyBuffer_Release(&view)
        end += 1
    return end, xid, packed.contents()


def unpack_frames(bytes packed not None):
    cdef Cursor rest = cursor_of(packed)
    cdef object whole = memoryview(packed)
    cdef uint32_t size
    cdef Py_ssize_t end
    cdef list frames = []
    while left(&rest):
        memcpy(&size, take(&rest, sizeof(size)), sizeof(size))
        take(&rest, size)
        end = len(packed) - left(&rest)
        frames.append(whole[end - size : end])
    return frames


cdef int64_t xid_of(Cursor frame) except -1:
    """A streamed change names its subtransaction right after its kind."""
    take(&frame, FRAME_HEADER + 1)
    return read_unsigned(&frame, 4)


cdef bint is_row_of(Cursor frame, int64_t xid) except -1:
    return left(&frame) > FRAME_HEADER and frame.at[FRAME_HEADER] in b"IUD" and xid_of(frame) == xid


cdef int put_without_xid(Buffer packed, Cursor frame) except -1:
    cdef uint32_t size = left(&frame) - 4
    packed.put(&size, sizeof(size))
    packed.put(take(&frame, FRAME_HEADER + 1), FRAME_HEADER + 1)
    take(&frame, 4)
    return packed.put_rest(frame)
