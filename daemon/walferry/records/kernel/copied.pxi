# Copied rows become records in two steps. A worker converts their cells, without the GIL. The loop adds
# what depends on the position at which they land, and that is the same for every row of a chunk.

cdef struct RowEnds:
    Py_ssize_t line, key, cells
    bint is_left_out  # by a `where`


@cython.final
cdef class CopiedRows:
    cdef Writer plan
    cdef Template key, value  # None if the rows can be converted only as they land
    cdef Buffer lines, converted
    cdef RowEnds* ends  # those of row n are at n + 1, so that each row starts at the ends before it
    cdef Py_ssize_t count

    def __cinit__(self, Writer plan not None, list lines not None):
        cdef Py_buffer view
        self.plan, self.lines, self.converted = plan, Buffer(), Buffer()
        self.ends = <RowEnds*>PyMem_Calloc(len(lines) + 1, sizeof(RowEnds))
        if self.ends == NULL:
            raise MemoryError
        for line in tuple(lines):
            PyObject_GetBuffer(line, &view, PyBUF_SIMPLE)
            try:
                self.lines.put(view.buf, view.len)
            finally:
                PyBuffer_Release(&view)
            self.count += 1
            self.ends[self.count].line = self.lines.size
        if self.count and plan.topic is not None:
            self.choose_templates()
        if self.value is not None:
            self.convert()

    def __dealloc__(self):
        PyMem_Free(self.ends)

    def __len__(self):
        return self.count

    @property
    def size(self):
        return self.lines.size + self.converted.size + self.count * sizeof(RowEnds)

    cdef int choose_templates(self) except -1:
        """A transform can put a position among the cells or into the key, or a cell into a header."""
        cdef Template key = self.plan.layout(Variant.KEY)[0] if self.plan.key_columns else None
        cdef Template value, header
        value, headers = self.plan.layout(Variant.READ)
        if value is None or value.reads_stamp(value.row_start, value.row_stop):
            return 0
        if key is not None and key.reads_stamp(0, key.count):
            return 0
        for _, header in headers:
            if header.width:
                return 0
        if self.plan.width + self.plan.computed < max(value.width, 0 if key is None else key.width):
            raise ValueError("the template is for a wider row")
        self.key, self.value = key, value
        return 0

    cdef int convert(self) except -1:
        cdef RowChange change = RowChange(Stamp(0))
        cdef Py_ssize_t row = 0
        change.start(self.plan.width, self.plan.computed)
        self.converted.reserve(2 * self.lines.size)
        if self.plan.calls:
            return self.convert_with_calls(change)
        with nogil:
            while row < self.count and not self.converted.took_gil:
                self.convert_row(change, row)
                row += 1
        # These rows have values that need Python. Waiting for the GIL at each would take far longer.
        while row < self.count:
            self.convert_row(change, row)
            row += 1
        return 0

    cdef int convert_with_calls(self, RowChange change) except -1:
        cdef Py_ssize_t row
        for row in range(self.count):
            change.read_copy_line(self.line(row))
            if self.plan.keeps_copied_row(change):
                self.write_cells(change, row)
            else:
                self.ends[row + 1].key = self.ends[row + 1].cells = self.converted.size
                self.ends[row + 1].is_left_out = True
        return 0

    cdef inline int convert_row(self, RowChange change, Py_ssize_t row) except -1 nogil:
        change.read_copy_line(self.line(row))
        return self.write_cells(change, row)

    cdef inline int write_cells(self, RowChange change, Py_ssize_t row) except -1 nogil:
        if self.key is not None:
            self.key.write_slots(self.converted, change, change.after, 0, self.key.count)
            self.converted.put_bytes(self.key.ending)
        self.ends[row + 1].key = self.converted.size
        self.value.write_slots(self.converted, change, change.after, self.value.row_start, self.value.row_stop)
        self.ends[row + 1].cells = self.converted.size
        return 0

    cdef inline Cursor line(self, Py_ssize_t row) noexcept nogil:
        return self.lines.between(self.ends[row].line, self.ends[row + 1].line)

    def records(self, uint64_t lsn, *, bint limited=True):
        cdef RowChange change = RowChange(Stamp(lsn))
        cdef list out = []
        cdef Py_ssize_t row
        change.start(self.plan.width, self.plan.computed)
        change.is_unlimited = not limited
        cdef bint needs_bounds = self.converted.lost_bounds and self.plan.epoch is not None
        if self.value is not None and not needs_bounds:
            self.add_converted(change, out)
        else:
            for row in range(self.count):
                self.add_from_line(change, row, out)
        return out

    cdef int add_converted(self, RowChange change, list out) except -1:
        cdef Writer plan = self.plan
        cdef Buffer around = Buffer()
        self.value.write_slots(around, change, change.after, 0, self.value.row_start)
        cdef Py_ssize_t row, head = around.size
        self.value.write_slots(around, change, change.after, self.value.row_stop, self.value.count)
        around.put_bytes(self.value.ending)

        cdef list headers = plan.with_headers(change, Variant.READ, None)
        cdef Py_ssize_t room = plan.size_limit.bytes - plan.size(None, around.size, headers)
        if plan.epoch is not None:
            headers = with_order(headers, plan.epoch, change.stamp, c'r', plan.version)
        cdef RowEnds before, ends
        for row in range(self.count):
            before, ends = self.ends[row], self.ends[row + 1]
            if ends.is_left_out:
                continue
            if ends.cells - before.cells > room and not change.is_unlimited:
                self.add_from_line(change, row, out)  # which trims it, or refuses it
                continue
            key = None if self.key is None else rest_of(self.converted.between(before.cells, ends.key))
            value = inserted(self.converted.between(ends.key, ends.cells), around, head)
            out.append((plan.topic, key, value, headers))
        return 0

    cdef int add_from_line(self, RowChange change, Py_ssize_t row, list out) except -1:
        change.read_copy_line(self.line(row))
        if self.plan.calls and not self.plan.keeps_copied_row(change):
            return 0
        return self.plan.write_new_row(change, Variant.READ, c'r', None, out)


cdef inline bytes inserted(Cursor middle, Buffer around, Py_ssize_t position):
    cdef bytes whole = PyBytes_FromStringAndSize(NULL, around.size + left(&middle))
    cdef char* target = PyBytes_AS_STRING(whole)
    memcpy(target, around.data, position)
    memcpy(target + position, middle.at, left(&middle))
    memcpy(target + position + left(&middle), around.data + position, around.size - position)
    return whole


def numbered_rows(list lines not None, tuple columns not None):
    cdef RowChange change = RowChange(Stamp(0))
    cdef Py_buffer view
    cdef list rows = []
    change.start(1 + len(columns))
    for line in tuple(lines):
        PyObject_GetBuffer(line, &view, PyBUF_SIMPLE)
        try:
            change.read_copy_line(cursor_over(view.buf, view.len))
            rows.append(numbered_row(change.after, columns))
        finally:
            PyBuffer_Release(&view)
    return rows


cdef tuple numbered_row(Cell* cells, tuple columns):
    if cells[0].state != HAS_TEXT:
        malformed("a row without its number")
    cdef int64_t number = read_digits(&cells[0].text, 1, 18)
    expect_end(&cells[0].text)
    cdef dict values = {}
    cdef Py_ssize_t index
    for index, name in enumerate(columns, 1):
        values[name] = rest_of(cells[index].text) if cells[index].state == HAS_TEXT else None
    return number, values
