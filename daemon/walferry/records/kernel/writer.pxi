# A writer turns one table's changes into records: which ones, in which order, and within which size.

cpdef enum Variant:
    """The templates that a writer asks its plan for, each when it is first needed."""
    KEY
    KEY_HEADER
    READ
    CREATE
    UPDATE
    UPDATE_WITH_BEFORE
    DELETE
    TRUNCATE
    SWEEP_DELETE
    COPY_TRUNCATE


cdef enum:
    VARIANTS = 10
    NEVER_TRIMMED = 100  # no value of a fixed-size type, which has no placeholder, is longer

cdef enum:  # what a change gives, as bits: a change of key gives a delete and a create
    CREATES = 1
    UPDATES = 2
    DELETES = 4


cdef Py_ssize_t size_of(bytes key, list headers) except -1:
    cdef Py_ssize_t size = 0 if key is None else len(key)
    if headers is not None:
        for name, content in headers:
            size += len(name.encode()) + len(content)
    return size


@cython.final
cdef class SizeLimit:
    cdef public Py_ssize_t bytes
    cdef object __weakref__

    def __cinit__(self):
        self.bytes = 2**31 - 1


cdef class Writer:
    cdef readonly SizeLimit size_limit
    cdef readonly bint rereads
    cdef public Epoch epoch  # None unless records get the header of their order
    cdef public bytes version
    cdef public tuple array_columns
    cdef readonly str topic
    cdef str label
    cdef tuple names, key_columns, identity_columns, needed_columns, moved_by, calls
    cdef bytes in_identity
    cdef int width, computed, wanted
    cdef bint tombstones, trims, doubts_old_rows, filters_by_identity
    cdef list layouts

    def __cinit__(self):
        self.layouts = [None] * VARIANTS
        self.in_identity, self.version, self.array_columns = b"", NO_DEFINITION, ()
        self.size_limit, self.calls = SizeLimit(), ()

    def __init__(
        self, table, str topic, *, needed_columns, operations, key_columns=(), bint tombstones=False,
        bint trims=False, bint rereads=False, moved_by=(Variant.KEY,), SizeLimit size_limit=None,
        calls=(), computed_names=(), bint doubts_old_rows=False,
    ):
        cdef Call call
        self.rereads, self.size_limit = rereads, size_limit or self.size_limit
        self.moved_by = tuple([int(variant) for variant in moved_by])
        self.label, self.topic, self.tombstones, self.trims = str(table), topic, tombstones, trims
        self.names = shared(tuple([column.name for column in table.columns] + list(computed_names)))
        self.in_identity = shared(bytes([column.in_identity for column in table.columns]))
        self.width = len(self.in_identity)
        self.calls, self.computed, self.doubts_old_rows = tuple(calls), len(self.names) - self.width, doubts_old_rows
        self.filters_by_identity = True
        for call in self.calls:
            if call.arguments is not None and call.arguments.width > len(self.names):
                raise ValueError("a function's arguments are for a wider row")
            if call.target < 0:
                self.filters_by_identity &= call.takes_only(self.in_identity)
            elif not self.width <= call.target < len(self.names):
                raise ValueError("a function's result has no cell")
        positions = {name: index for index, name in enumerate(self.names[:self.width])}
        self.key_columns = shared(tuple([positions[name] for name in key_columns]))
        self.needed_columns = shared(tuple([positions[name] for name in needed_columns]))
        self.identity_columns = shared(tuple([positions[name] for name in table.key]))
        bits = {"insert": CREATES, "update": UPDATES, "delete": DELETES}
        self.wanted = sum([bits[operation] for operation in operations])

    def convert(self, list lines not None):
        return CopiedRows(self, lines)

    def copied(self, list lines not None, uint64_t lsn, *, bint limited=True):
        return self.convert(lines).records(lsn, limited=limited)

    def keys(self, list lines not None):
        cdef RowChange change = RowChange(Stamp(0))
        cdef list keys = []
        change.start(self.width)
        for line in lines:
            text = bytes(line)
            change.read_copy_line(cursor_of(text))
            keys.append(self.key(change, Variant.KEY, change.after))
        return keys

    def end_copy(self):
        self.layouts[<int>Variant.READ] = None

    def _rowless(self, Variant variant, Stamp stamp not None):
        cdef RowChange change = RowChange(stamp)
        cdef list out = []
        change.start(0)
        self.write_record(change, variant, c't', None, None, out)
        return out

    def _swept(self, bytes key not None, list encoded not None, uint64_t lsn):
        cdef RowChange change = RowChange(Stamp(lsn))
        cdef list out = []
        change.start(self.width, self.computed)
        change.point_at(change.before, encoded, ENCODED, UNSENT)
        cdef uint8_t kind = c's' if self.epoch is None or self.has_present_schema(key) else c'x'
        self.write_delete(change, Variant.SWEEP_DELETE, kind, key, None, out)
        return out

    def _swept_old_key(self, bytes key not None, uint64_t lsn):
        headers = None if self.epoch is None else with_order(None, self.epoch, Stamp(lsn), c'x', self.version)
        return [(self.topic, key, None, headers)]

    cdef bint has_present_schema(self, bytes key) except -1:
        """A key starts with its schema or that schema's id, and in JSON with its first field's name."""
        cdef Template template = self.layout(Variant.KEY)[0]
        return template.count > 0 and key.startswith(<bytes>template.slots[0].preceding)

    cdef inline tuple layout(self, Variant variant):
        layout = self.layouts[<int>variant]
        if layout is None:
            layout = self.layouts[<int>variant] = self._layout(variant)
        return <tuple?>layout

    cdef bytes key(self, RowChange change, Variant variant, const Cell* row):
        if not self.key_columns:
            return None
        return (<Template?>self.layout(variant)[0]).render(change, row)

    cdef int read(self, RowChange change, uint8_t operation, Cursor message, dict reread=None) except -1:
        """Parses a message into `change`, and says what it gives. `reread` has what a look-up has found."""
        change.start(self.width, self.computed)
        change.read_message(operation, message, <const uint8_t*>PyBytes_AS_STRING(self.in_identity))
        if reread:
            self.fill_in(change, reread)
        if self.calls:
            operation = self.filtered(change, operation, reread is not None)
        if operation == c'I':
            return self.wanted & CREATES
        if operation != c'U':
            return self.wanted & DELETES if operation == c'D' else 0
        change.moves = change.has_before and self.key_changes(change)
        return self.wanted & (DELETES | CREATES if change.moves else UPDATES)

    cdef int fill_in(self, RowChange change, dict reread) except -1:
        cdef int index
        for index in self.needed_columns:
            if change.after[index].state != UNAVAILABLE or self.names[index] not in reread:
                continue
            text = reread[self.names[index]]
            if text is None:
                change.after[index].state = IS_NULL
            else:
                change.after[index] = Cell(HAS_TEXT, cursor_of(text))
        return 0

    cdef int filtered(self, RowChange change, uint8_t operation, bint is_reread) except -1:
        """Calls the functions, and gives the operation as it looks to the rows that pass `where`, or zero.

        A doubt never publishes a row, and never withholds a delete. A new row stays undecided only if the
        look-up cannot find it, and then a later change or a copy settles it.
        """
        cdef int old = UNDECIDED, new = FAILS
        del change.results[:]
        if operation != c'D':
            new = make_calls(self.calls, change, change.after, UNAVAILABLE)
            if new == UNDECIDED:  # a change that waits for its values is read again once it has them
                new = PASSES if not is_reread and self.lacks_values(change) else FAILS
        if operation == c'I':
            return operation if new == PASSES else 0
        if change.has_before:
            if self.doubts_old_rows:
                self.copy_identity(change.before, change.before)
            old = make_calls(self.calls, change, change.before, UNSENT)
        elif self.filters_by_identity:
            old = new
        if old == FAILS:
            change.has_before = False
            return c'I' if new == PASSES else 0
        if new == PASSES:
            return operation
        if not change.has_before:
            self.copy_identity(change.after, change.before)
            change.has_before = True
        return c'D'

    cdef int copy_identity(self, const Cell* source, Cell* old_row) except -1:
        """Leaves in `old_row` only what names the row."""
        cdef int index
        for index in range(self.width):
            if index in self.key_columns or index in self.identity_columns:
                old_row[index] = source[index]
            else:
                old_row[index].state = UNSENT
        return 0

    cdef bint keeps_copied_row(self, RowChange change) except -1:
        del change.results[:]
        return make_calls(self.calls, change, change.after, UNAVAILABLE) == PASSES

    cdef bint key_changes(self, RowChange change) except -1:
        cdef int variant
        cdef Template key
        if not self.key_columns:
            return False
        for variant in self.moved_by:
            key = <Template?>self.layout(<Variant>variant)[0]
            if key.width <= change.width and key.takes_same_cells(change.before, change.after):
                continue
            if key.render(change, change.before) != key.render(change, change.after):
                return True
        return False

    cdef bint lacks_values(self, RowChange change) except -1:
        """Whether the new row has unchanged TOAST values, and can be looked up."""
        cdef int index
        for index in range(self.width):
            if change.after[index].state == UNAVAILABLE and index in self.needed_columns:
                break
        else:
            return False
        for index in self.identity_columns:
            if change.after[index].state != HAS_TEXT:
                return False
        return len(self.identity_columns) > 0

    cdef int write(self, RowChange change, int gives, list out) except -1:
        cdef bint moves = change.moves
        cdef list headers = None
        if gives & DELETES:
            if moves:
                headers = [("__debezium.newkey", self.key(change, Variant.KEY_HEADER, change.after))]
            key = self.key(change, Variant.KEY, change.before)
            self.write_delete(change, Variant.DELETE, c'm' if moves else c'd', key, headers, out)
            change.stamp.numbers.of[<int>Field.TOTAL_ORDER] += 1
            change.stamp.numbers.of[<int>Field.TABLE_ORDER] += 1
        if gives & CREATES:
            if moves:
                headers = [("__debezium.oldkey", self.key(change, Variant.KEY_HEADER, change.before))]
            change.stamp.numbers.ordinal += moves
            self.write_new_row(change, Variant.CREATE, c'n' if moves else c'c', headers, out)
            change.stamp.numbers.ordinal -= moves
        if gives & UPDATES:
            variant = Variant.UPDATE_WITH_BEFORE if change.has_before else Variant.UPDATE
            self.write_new_row(change, variant, c'u', None, out)
        return 0

    cdef int write_new_row(self, RowChange change, Variant variant, uint8_t kind, list headers, list out) except -1:
        if self.topic is not None:
            key = self.key(change, Variant.KEY, change.after)
            return self.write_record(change, variant, kind, key, headers, out)
        cdef list texts = []
        cdef Cell* cell
        for cell in change.after[:change.width]:
            if cell.state == HAS_TEXT:
                texts.append(rest_of(cell.text))
            else:
                texts.append(None if cell.state == IS_NULL else ...)
        event = self._event(texts)
        out.append(event if self.epoch is None else ordered_event(event, self.epoch, change.stamp, 0))
        return 0

    cdef int write_delete(
        self, RowChange change, Variant variant, uint8_t kind, bytes key, list headers, list out
    ) except -1:
        self.write_record(change, variant, kind, key, headers, out)
        if self.tombstones and key is not None:
            if self.epoch is not None:
                headers = with_order(headers, self.epoch, change.stamp, kind, self.version)
            out.append((self.topic, key, None, headers))
        return 0

    cdef int write_record(
        self, RowChange change, Variant variant, uint8_t kind, bytes key, list headers, list out
    ) except -1:
        cdef Template template = self.layout(variant)[0]
        headers = self.with_headers(change, variant, headers)
        change.out.lost_bounds = False
        # The value is measured in the buffer, so that one that is refused is never copied.
        cdef bint has_value = template is not None and template.write(change, change.after)
        if change.out.lost_bounds and self.array_columns:
            headers = with_bounds(headers, change, self.array_columns, variant != Variant.DELETE)
        cdef Py_ssize_t size = self.size(key, change.out.size if has_value else 0, headers)
        if size > self.size_limit.bytes and not change.is_unlimited:
            headers = self.trim(change, template, key, size, headers or [])
        cdef bytes value = change.out.take_contents() if has_value else None
        if self.epoch is not None:
            if self.has_placeholder(change, variant != Variant.DELETE):
                kind &= ~CAPITAL
            headers = with_order(headers, self.epoch, change.stamp, kind, self.version)
        out.append((self.topic, key, value, headers))
        return 0

    cdef inline list with_headers(self, RowChange change, Variant variant, list headers):
        cdef Template header
        for name, header in <tuple?>self.layout(variant)[1]:
            content = header.render(change, change.after)
            if content is not None:
                headers = [*(headers or ()), (name, content)]
        return headers

    cdef inline Py_ssize_t size(self, bytes key, Py_ssize_t value_size, list headers) except -1:
        return size_of(key, headers) + value_size + (0 if self.epoch is None else HEADER_SIZE)

    cdef bint has_placeholder(self, RowChange change, bint has_after) noexcept:
        cdef int index
        for index in range(change.width):
            if has_after and change.after[index].state == UNAVAILABLE:
                return True
            if change.has_before and change.before[index].state == UNAVAILABLE:
                return True
        return False

    cdef list trim(self, RowChange change, Template template, bytes key, Py_ssize_t size, list headers):
        """Leaves a value that fits in `change.out`, and gives the headers that go with it."""
        cdef list names = []
        cdef int column
        while self.trims and template is not None:
            column = self.drop_largest_cell(change, template)
            if column < 0:
                break
            if self.names[column] not in names:
                names.append(self.names[column])
            template.write(change, change.after)
            noted = [*headers, trimmed_header(names)]
            if self.size(key, change.out.size, noted) <= self.size_limit.bytes:
                return noted
        change.out.clear()  # a paused table's stream may write nothing more for long
        raise self._oversize(key, size)

    cdef int drop_largest_cell(self, RowChange change, Template template) except -2:
        """Returns its column, or -1 if only small cells and the key are left."""
        cdef Cell* largest = NULL
        cdef Cell* cell
        cdef Slot* slot
        cdef int column = -1
        cdef Py_ssize_t size = NEVER_TRIMMED
        for slot in template.slots[:template.count]:
            if not is_cell(slot) or slot.column in self.key_columns:
                continue
            cell = &(change.before if slot.field == Field.BEFORE else change.after)[slot.column]
            if cell.state == HAS_TEXT and left(&cell.text) > size:
                largest, column, size = cell, slot.column, left(&cell.text)
        if largest != NULL:
            largest.state = UNAVAILABLE
        return column


cdef tuple trimmed_header(list names):
    return "__walferry.trimmed", json.dumps(names, ensure_ascii=False, separators=(",", ":")).encode()


@cython.final
cdef class Incomplete:
    """A change that waits for its unchanged TOAST values, or for its turn. It holds all that it needs."""

    cdef readonly Writer plan
    cdef readonly object xid
    cdef readonly tuple columns, identity, progress
    cdef readonly bint opens
    cdef int gives
    cdef uint8_t operation
    cdef object frame  # kept and not copied, since it can be huge
    cdef Py_ssize_t start  # of its tuples
    cdef Numbers numbers
    cdef bytes origin
    cdef RowChange spare  # its stream's, in which one change after another is completed

    @staticmethod
    cdef Incomplete of(Writer plan, RowChange change, uint8_t operation, frame, Py_ssize_t start, bint lacks):
        cdef Incomplete self = Incomplete.__new__(Incomplete)
        cdef int index
        self.plan, self.operation, self.frame, self.start = plan, operation, frame, start
        self.numbers, self.origin, self.xid = change.stamp.numbers, change.stamp.origin, change.stamp.get(Field.XID)
        self.identity = self.columns = ()
        if not lacks:
            return self
        self.identity = tuple([rest_of(change.after[index].text) for index in plan.identity_columns])
        self.columns = tuple(
            [plan.names[index] for index in plan.needed_columns if change.after[index].state == UNAVAILABLE]
        )
        return self

    def complete(self, dict values not None):
        cdef Py_buffer view
        cdef Cursor message
        PyObject_GetBuffer(self.frame, &view, PyBUF_SIMPLE)
        try:
            message = cursor_over(view.buf, view.len)
            take(&message, self.start)
            return self.records(message, values)
        finally:
            PyBuffer_Release(&view)

    cdef list records(self, Cursor message, dict values):
        cdef RowChange change = self.spare
        change.stamp.numbers, change.stamp.origin = self.numbers, self.origin
        cdef list out = []
        cdef int gives = self.plan.read(change, self.operation, message, values)
        self.plan.write(change, gives, out)
        if gives == DELETES and self.gives == DELETES | CREATES:
            # The row under its new key fails `where`. Its event has been counted, so it is a delete too.
            self.plan.copy_identity(change.after, change.before)
            change.stamp.numbers.ordinal += 1
            self.plan.write(change, DELETES, out)
        return out
