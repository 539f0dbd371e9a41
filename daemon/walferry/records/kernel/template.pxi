# A template is a key, a value or a header with its constant bytes built once, and slots for the rest.

cdef enum:
    DEEPEST_MESSAGE = 32


cdef struct Slot:  # it owns a reference to each object
    PyObject* preceding  # the constant bytes before it
    PyObject* present  # what precedes its value unless that is null: Avro's branch, or Protobuf's tag
    PyObject* converter
    Field field
    int column


@cython.final
cdef class Template:
    cdef Dialect dialect
    cdef Slot* slots
    cdef int count
    cdef int width  # the columns that a change must have
    cdef int row_start, row_stop  # the slots from the first cell to the last, with the messages around them
    cdef bytes ending

    def __cinit__(self, Dialect dialect, slots, bytes ending not None):
        cdef Slot* slot
        cdef Converter converter
        cdef int depth = 0, outermost = 0
        cdef bint is_in_row = False
        self.dialect, self.ending = dialect, ending
        cdef list given = list(slots)
        self.slots = <Slot*>PyMem_Calloc(len(given) + 1, sizeof(Slot))
        if self.slots == NULL:
            raise MemoryError
        for preceding, field, present, column, converter in given:
            if type(preceding) is not bytes or type(present) is not bytes:
                raise TypeError("expected bytes")
            slot = &self.slots[self.count]
            slot.field, slot.column = field, column
            slot.preceding, slot.present, slot.converter = owned(preceding), owned(present), owned(converter)
            self.count += 1
            if not depth:
                outermost, is_in_row = self.count - 1, False
            if is_cell(slot):
                if converter is None or not 0 <= slot.column < MOST_COLUMNS:
                    raise ValueError("a cell's slot needs a column and a converter")
                self.row_start, is_in_row = self.row_start if self.width else outermost, True
                self.width = max(self.width, slot.column + 1)
            depth += (slot.field == Field.MESSAGE_START) - (slot.field == Field.MESSAGE_END)
            if not 0 <= depth <= DEEPEST_MESSAGE:
                raise ValueError("a message ends before it starts, or lies too deep")
            self.row_stop = self.count if is_in_row else self.row_stop

    def __dealloc__(self):
        cdef Slot* slot
        for slot in self.slots[:self.count]:
            Py_XDECREF(slot.preceding)
            Py_XDECREF(slot.present)
            Py_XDECREF(slot.converter)
        PyMem_Free(self.slots)

    def fill(self, Stamp stamp not None, list texts not None):
        """Renders with `texts` as the new row."""
        cdef RowChange change = RowChange(stamp)
        change.start(len(texts))
        change.point_at(change.after, texts, HAS_TEXT, IS_NULL)
        return self.render(change, change.after)

    cdef bytes render(self, RowChange change, const Cell* after):
        """None for a header whose field is null. A key's template takes either row as `after`."""
        return change.out.take_contents() if self.write(change, after) else None

    cdef bint write(self, RowChange change, const Cell* after) except -1:
        """Leaves the bytes in `change.out`, and says whether there is a value."""
        if change.width < self.width:
            raise ValueError("the template is for a wider row")
        change.out.clear()
        cdef bint has_value = self.write_slots(change.out, change, after, 0, self.count)
        change.out.put_bytes(self.ending)
        return has_value

    cdef bint write_slots(self, Buffer out, RowChange change, const Cell* after, int start, int stop) except -1 nogil:
        cdef const Slot* slot
        cdef int index, depth = 0
        cdef Py_ssize_t starts[DEEPEST_MESSAGE]
        for index in range(start, stop):
            slot = &self.slots[index]
            out.put_bytes(<bytes>slot.preceding)
            if slot.field == Field.AFTER:
                write_slot(out, slot, &after[slot.column])
            elif slot.field == Field.BEFORE:
                write_slot(out, slot, &change.before[slot.column])
            elif slot.field == Field.MESSAGE_START:
                starts[depth] = out.size
                depth += 1
            elif slot.field == Field.MESSAGE_END:
                depth -= 1
                out.insert_length(starts[depth], self.dialect)
            elif has_field(change.stamp, slot.field):
                out.put_bytes(<bytes>slot.present)
                write_field(out, change, slot.field, self.dialect)
            elif self.dialect == Dialect.PLAIN:
                return False
            elif self.dialect == Dialect.AVRO:
                out.put_byte(0)
            elif self.dialect == Dialect.JSON:
                out.put(b"null", 4)
        return True

    cdef bint takes_same_cells(self, const Cell* one, const Cell* other) noexcept:
        """If so, it renders these two rows alike."""
        cdef Slot* slot
        for slot in self.slots[:self.count]:
            if slot.field != Field.AFTER:
                continue
            if one[slot.column].state != HAS_TEXT or other[slot.column].state != HAS_TEXT:
                return False
            if not is_same(one[slot.column].text, other[slot.column].text):
                return False
        return True

    cdef bint reads_stamp(self, int start, int stop) noexcept:
        cdef int index
        for index in range(start, stop):
            if <int>self.slots[index].field < <int>Field.BEFORE:
                return True
        return False


cdef inline PyObject* owned(value) noexcept:
    Py_INCREF(value)
    return <PyObject*>value


cdef inline bint is_cell(const Slot* slot) noexcept nogil:
    return slot.field == Field.BEFORE or slot.field == Field.AFTER


cdef inline int write_slot(Buffer out, const Slot* slot, const Cell* cell) except -1 nogil:
    """Only Protobuf's cells have a tag. Its null is no bytes at all, so the tag is then taken back."""
    if not PyBytes_GET_SIZE(<bytes>slot.present):
        return write_cell(out, <Converter>slot.converter, cell)
    cdef Py_ssize_t start = out.size
    out.put_bytes(<bytes>slot.present)
    cdef Py_ssize_t after_tag = out.size
    write_cell(out, <Converter>slot.converter, cell)
    if out.size == after_tag:
        out.size = start
    return 0


cdef inline int write_cell(Buffer out, Converter converter, const Cell* cell) except -1 nogil:
    if cell.state == HAS_TEXT:
        return converter.write(out, cell.text)
    if cell.state == IS_NULL:
        return out.put_bytes(converter.null)
    if cell.state == UNSENT:
        return out.put_bytes(converter.unsent)
    if cell.state == UNAVAILABLE:
        return out.put_bytes(converter.unavailable)
    return out.put_rest(cell.text)


cdef inline bint has_field(Stamp stamp, Field field) noexcept nogil:
    if field == Field.ORIGIN:
        return stamp.origin is not None
    return <int>field >= NUMBER_FIELDS or stamp.get(field) != NO_NUMBER


cdef inline int write_field(Buffer out, RowChange change, Field field, Dialect dialect) except -1 nogil:
    if <int>field >= NUMBER_FIELDS:
        return write_text_field(out, change.stamp, change.numerals, field, dialect)
    if is_binary(dialect):
        return out.put_varint(change.stamp.get(field), dialect)
    return write_numeral(out, &change.numerals[<int>field], change.stamp.get(field))


cdef int write_numeral(Buffer out, Numeral* latest, int64_t number) except -1 nogil:
    """An envelope has over a hundred digits, and most are those of the record before it."""
    if latest.size and latest.number == number:
        return out.put_rest(cursor_over(latest.digits, latest.size))
    cdef Py_ssize_t start = out.size
    out.put_integer(number, Dialect.JSON)
    latest.number, latest.size = number, out.size - start
    memcpy(latest.digits, out.data + start, latest.size)
    return 0


cdef int write_text_field(Buffer out, Stamp stamp, Numeral* numerals, Field field, Dialect dialect) except -1 nogil:
    cdef bint plain = dialect == Dialect.PLAIN
    if field == Field.ORIGIN:
        return out.put_bytes(stamp.origin) if plain else write_string(out, cursor_within(stamp.origin), dialect)

    cdef Py_ssize_t start = 0 if plain else out.open_string(dialect)
    if field == Field.TRANSACTION_ID:
        out.put_digits(stamp.get(Field.XID), 1)
        out.put_byte(c':')
        out.put_digits(stamp.numbers.id_lsn, 1)
    else:
        out.put_byte(c'[')
        write_sequence_item(out, &numerals[<int>Field.SEQUENCE], stamp.numbers.previous_commit_lsn, dialect)
        out.put_byte(c',')
        write_sequence_item(out, &numerals[<int>Field.LSN], stamp.numbers.sequence_lsn, dialect)
        out.put_byte(c']')
    return 0 if plain else out.close_string(start, dialect)


cdef int write_sequence_item(Buffer out, Numeral* latest, int64_t lsn, Dialect dialect) except -1 nogil:
    """The sequence is a JSON array of strings, inside a string."""
    if lsn == NO_NUMBER:
        return out.put(b"null", 4)
    write_inner_quote(out, dialect)
    write_numeral(out, latest, lsn)
    return write_inner_quote(out, dialect)


cdef inline int write_inner_quote(Buffer out, Dialect dialect) except -1 nogil:
    return out.put(b'\\"', 2) if dialect == Dialect.JSON else out.put_byte(c'"')
