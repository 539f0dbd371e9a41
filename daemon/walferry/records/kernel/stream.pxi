# The transactions of one pgoutput stream: where each row stands in its own, and whether it is published.

cdef enum:
    FRAME_HEADER = 25  # XLogData: 'w', the message's LSN, the server's LSN, the time
    ROW_HEADER = FRAME_HEADER + 5  # and then the operation and the relation's oid
    ORDINALS = 4  # for each change: its own, that of a changed key's insert, and those of what follows it


cdef int64_t MICROS_BEFORE_2000 = 946_684_800_000_000


cdef struct Begin:
    uint32_t xid
    uint64_t commit_lsn
    int64_t commit_micros  # since 1970


cdef struct Commit:
    uint64_t end_lsn
    int64_t delay_micros  # from the commit until the server sent this


cdef inline Cursor cursor_on(frame) except *:
    """It is good for as long as the caller holds the frame, whose bytes never move."""
    cdef Py_buffer view
    PyObject_GetBuffer(frame, &view, PyBUF_SIMPLE)
    cdef Cursor whole = cursor_over(view.buf, view.len)
    PyBuffer_Release(&view)
    return whole


cdef inline int kind_of(Cursor frame) noexcept:
    """The letter of its pgoutput message, or -1 if it holds none."""
    return frame.at[FRAME_HEADER] if left(&frame) > FRAME_HEADER and peek(&frame) == c'w' else -1


cdef Begin read_begin(Cursor frame) except *:
    cdef Begin begin
    take(&frame, FRAME_HEADER + 1)
    begin.commit_lsn = read_unsigned(&frame, 8)
    begin.commit_micros = <int64_t>(read_unsigned(&frame, 8) + MICROS_BEFORE_2000)
    begin.xid = read_unsigned(&frame, 4)
    expect_end(&frame)
    return begin


cdef Commit read_commit(Cursor frame) except *:
    cdef Commit commit
    take(&frame, FRAME_HEADER - 8)
    cdef uint64_t sent_at = read_unsigned(&frame, 8)
    take(&frame, 10)  # its letter, its flags, and the LSN that Begin gave
    commit.end_lsn = read_unsigned(&frame, 8)
    commit.delay_micros = <int64_t>(sent_at - read_unsigned(&frame, 8))
    expect_end(&frame)
    return commit


def parse_begin(frame):
    cdef Begin begin = read_begin(cursor_on(frame))
    return begin.commit_lsn, begin.commit_micros, begin.xid


def parse_commit(frame):
    cdef Commit commit = read_commit(cursor_on(frame))
    return commit.end_lsn, commit.delay_micros / 1e6


@cython.final
cdef class Tally:
    cdef int64_t creates, updates, deletes, truncates

    cdef inline void add(self, int gives) noexcept:
        self.creates += gives & CREATES != 0
        self.updates += gives & UPDATES != 0
        self.deletes += gives & DELETES != 0


cdef class RowEncoder:
    cdef readonly dict plans
    cdef readonly object withheld
    cdef readonly bint is_deferring
    cdef set whole_rows
    cdef uint64_t floor, known_from, commit_before
    cdef KeyPositions key_positions
    cdef bint defers
    cdef readonly Stamp _stamp
    cdef readonly dict _events_by_table  # of this transaction; None unless events are numbered
    cdef readonly bint _skipping, _opened
    cdef bint numbered, like_debezium
    cdef int64_t events
    cdef readonly object _muted
    cdef RowChange change, spare
    cdef dict tallies
    cdef uint64_t row_lsn, row_count, done_lsn, done_count

    def __cinit__(self):
        self.plans, self.tallies, self._muted, self.withheld = {}, {}, (), ()
        self.whole_rows, self.key_positions = set(), KeyPositions()
        self._stamp = Stamp(0)
        self.change, self.spare = RowChange(self._stamp), RowChange(Stamp(0))

    def __init__(self, *, bint numbered, bint like_debezium, bint defers):
        self.numbered, self.like_debezium, self.defers = numbered, numbered and like_debezium, defers

    def use_plan(self, oid, Writer plan, *, bint whole_rows=False):
        self.forget_plan(oid)
        self.plans[oid] = plan
        if whole_rows:
            self.whole_rows.add(oid)

    def forget_plan(self, oid):
        self.plans.pop(oid, None)
        self.whole_rows.discard(oid)

    def resume(self, *, uint64_t floor=0, uint64_t known_from=0, withheld=(), bint is_deferring=False):
        self.floor, self.known_from = floor, known_from
        self.withheld, self.is_deferring = withheld, is_deferring

    def begin(
        self, uint32_t xid, uint64_t commit_lsn, int64_t commit_micros, *, uint64_t commit_before=0, done=None,
        muted=(),
    ):
        self.start(Begin(xid, commit_lsn, commit_micros), commit_before)
        self.done_lsn, self.done_count = done or (0, 0)
        self._muted = muted

    cdef int start(self, Begin begin, uint64_t commit_before) except -1:
        self.commit_before = commit_before
        self._stamp.set(Field.XID, begin.xid)
        self._stamp.set(Field.ORIGIN_LSN, NO_NUMBER)
        self._stamp.set_commit_time(begin.commit_micros)
        self._stamp.numbers.id_lsn = self._stamp.numbers.commit_lsn = begin.commit_lsn
        self._stamp.numbers.ordinal = 0
        self._stamp.origin = None
        self.done_lsn = self.done_count = self.row_lsn = self.row_count = self.events = 0
        self._muted, self._skipping, self._opened = (), False, False
        self._events_by_table = {} if self.numbered else None
        return 0

    def _set_origin(self, bytes name not None, uint64_t lsn, bint skipping):
        self._stamp.origin, self._skipping = name, skipping
        self._stamp.set(Field.ORIGIN_LSN, lsn)

    cpdef void _end(self, uint64_t end_lsn) noexcept:
        self._stamp.numbers.previous_commit_lsn = end_lsn
        if self.like_debezium:
            self._stamp.numbers.id_lsn = end_lsn

    @property
    def progress(self):
        return max((self.row_lsn, self.row_count), (self.done_lsn, self.done_count))

    def take_counts(self):
        cdef Tally tally
        counts = {}
        for label, tally in self.tallies.items():
            for op, count in zip("cudt", (tally.creates, tally.updates, tally.deletes, tally.truncates)):
                if count:
                    counts[label, op] = count
        self.tallies = {}
        return counts

    def rows(self, list frames not None, Py_ssize_t start, list out not None):
        self._stamp.read_clock()
        return self.convert_run(frames, start, out)

    def transactions(self, list frames not None, Py_ssize_t start, list out not None):
        cdef list ended = []
        self._stamp.read_clock()
        cdef Py_ssize_t end = self.convert_run(frames, start, out)
        while end > start and self.may_go_on(frames, end):
            ended.append((self._stamp.numbers.commit_lsn, self._stamp.get(Field.COMMIT_US) / 1e6))
            self._end(read_commit(cursor_on(frames[end])).end_lsn)
            self.start(read_begin(cursor_on(frames[end + 1])), self._stamp.numbers.commit_lsn)
            start = end + 2
            end = self.convert_run(frames, start, out)
        return ended, range(start, end)

    cdef bint may_go_on(self, list frames, Py_ssize_t index) except -1:
        """Not past a change that waits, nor where each transaction ends with a record of its own."""
        if self.is_deferring or self.numbered or index + 1 >= len(frames):
            return False
        return kind_of(cursor_on(frames[index])) == c'C' and kind_of(cursor_on(frames[index + 1])) == c'B'

    cdef Py_ssize_t convert_run(self, list frames, Py_ssize_t index, list out) except -1:
        while index < len(frames) and self.convert(frames[index], out):
            index += 1
        return index

    cdef bint convert(self, owner, list out) except -1:
        """False for a frame that holds no row, or a row of a relation that is not yet planned."""
        cdef Cursor frame = cursor_on(owner)
        cdef int operation = kind_of(frame)
        if operation != c'I' and operation != c'U' and operation != c'D':
            return False
        take(&frame, 1)
        cdef uint64_t lsn = read_unsigned(&frame, 8)
        take(&frame, 17)  # the rest of the header, and the operation

        cdef object oid = read_unsigned(&frame, 4)
        if oid not in self.plans:
            return False
        cdef Py_ssize_t earlier = len(out)
        self.next_ordinal()
        cdef bint new = self.advance(lsn, out)
        cdef Writer plan = self.plans[oid]
        if plan is None or self._skipping or oid in self._muted or not (new or self.numbered):
            return True
        cdef int gives
        cdef bint fails = False
        try:
            gives = plan.read(self.change, operation, frame)
        except UnpublishableError:
            if not self.defers:
                raise
            gives, fails = UPDATES, True
        if gives:
            self.number(plan.label, 2 if gives == DELETES | CREATES else 1, new, out)
        if not (gives and new) or oid in self.withheld:
            return True
        if plan.key_columns and not fails:
            self.lift_above_key(plan, gives, lsn)
        cdef bint opens = len(out) > earlier
        cdef bint rereads = plan.rereads or (len(self.whole_rows) > 0 and oid in self.whole_rows)
        cdef bint lacks = not fails and rereads and gives != DELETES and plan.lacks_values(self.change)
        if not (fails or lacks or self.is_deferring) and self.write(plan, gives, out):
            self.tally(plan.label).add(gives)
            return True
        cdef Incomplete deferred = Incomplete.of(plan, self.change, operation, owner, ROW_HEADER, lacks)
        deferred.gives, deferred.opens, deferred.spare = gives, opens, self.spare
        deferred.progress = (self.row_lsn, self.row_count - 1)
        out.append(deferred)
        self.is_deferring = self.defers
        return True

    cdef int lift_above_key(self, Writer plan, int gives, uint64_t lsn) except -1:
        cdef uint64_t highest
        try:
            highest = self.key_positions.note(plan, self.change, gives, lsn)
        except (UnpublishableError, ProtocolError):
            return 0  # writing the change raises it again, in its turn
        if highest > lsn:
            self.lift_above(highest)
        return 0

    cdef bint write(self, Writer plan, int gives, list out) except -1:
        """False if the change is to be deferred. Completing it then raises its error again, in its turn."""
        cdef Py_ssize_t earlier = len(out)
        if self.defers and plan.topic is None:  # an outbox's event may need a topic that is not there yet
            return False
        try:
            plan.write(self.change, gives, out)
        except (UnpublishableError, ProtocolError):
            if not self.defers:
                raise
            del out[earlier:]
            return False
        return True

    def count(self, Incomplete completed not None):
        self.tally(completed.plan.label).add(completed.gives)

    cpdef void next_ordinal(self) noexcept:
        """Every change counts, published or not, so that any replay of the transaction gives the same."""
        self._stamp.numbers.ordinal += ORDINALS

    def _ordered(self, tuple record not None, Epoch epoch not None, Stamp stamp not None, int64_t step):
        return ordered_event(record, epoch, stamp, step)

    def _ordered_first(self, tuple record not None, Epoch epoch not None):
        return ordered_event(record, epoch, self._stamp, 1 - self._stamp.numbers.ordinal)

    cdef bint advance(self, uint64_t lsn, list out) except -1:
        """Counts a change, and says whether it comes after those that were published before a restart."""
        self.row_count = self.row_count + 1 if lsn == self.row_lsn else 1
        self.row_lsn = lsn
        self._stamp.set(Field.LSN, lsn)
        self.lift_above(self.floor)
        self._stamp.numbers.sequence_lsn = self._stamp.get(Field.LSN)
        self.lift_above(min(self.known_from, self.commit_before))
        cdef bint new = lsn > self.done_lsn or (lsn == self.done_lsn and self.row_count > self.done_count)
        if self.like_debezium and not self._skipping:
            # Its ids end with each change's own LSN, and it brackets changes that give no event too.
            self._stamp.numbers.id_lsn = lsn
            self.open(new, out)
        return new

    cdef inline void lift_above(self, uint64_t lsn) noexcept:
        if <uint64_t>self._stamp.get(Field.LSN) <= lsn:
            self._stamp.set(Field.LSN, lsn + 1)

    cdef int open(self, bint new, list out) except -1:
        if new and not self._opened:
            out.append(self._opening())
        self._opened = True
        return 0

    def _advance(self, uint64_t lsn, list out not None):
        self._stamp.read_clock()
        return self.advance(lsn, out)

    cdef int number(self, str label, int count, bint new, list out) except -1:
        """Gives the next events their places. BEGIN waits for the first, so an empty transaction has none."""
        if self._events_by_table is None:
            return 0
        self.open(new, out)
        cdef int64_t earlier = self._events_by_table.get(label, 0)
        self._stamp.set(Field.TOTAL_ORDER, self.events + 1)
        self._stamp.set(Field.TABLE_ORDER, earlier + 1)
        self.events += count
        self._events_by_table[label] = earlier + count
        return 0

    def _number(self, str label not None, bint new, list out not None):
        self.number(label, 1, new, out)

    cdef Tally tally(self, str label):
        tally = self.tallies.get(label)
        if tally is None:
            tally = self.tallies[label] = Tally()
        return tally

    def _tally_truncate(self, str label not None):
        cdef Tally tally = self.tally(label)
        tally.truncates += 1
