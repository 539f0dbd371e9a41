# The calls of the user's functions on a row. The result of `compute` becomes a further cell of that row, as
# PostgreSQL's text, so templates write it as they write any column. That of `where` is the row's verdict.

cdef enum Verdict:
    PASSES
    FAILS
    UNDECIDED  # the row lacks a value that a `where` needs


@cython.final
cdef class Call:
    cdef object function
    cdef Template arguments
    cdef int target

    def __cinit__(self, function, Template arguments, int target):
        self.function, self.arguments, self.target = function, arguments, target

    cdef bint has_arguments(self, const Cell* row) noexcept:
        cdef Slot* slot
        if self.arguments is None:
            return False
        for slot in self.arguments.slots[:self.arguments.count]:
            if row[slot.column].state != HAS_TEXT and row[slot.column].state != IS_NULL:
                return False
        return True

    cdef bint takes_only(self, bytes is_among) except -1:
        """`is_among` has a flag for each column."""
        cdef Slot* slot
        if self.arguments is None:
            return False
        for slot in self.arguments.slots[:self.arguments.count]:
            if slot.column >= len(is_among) or not is_among[slot.column]:
                return False
        return True


cdef int make_calls(tuple calls, RowChange change, Cell* row, State missing) except -1:
    """Gives the row's Verdict. Its computed cells are `missing` unless their arguments are all there.

    No function is called after a `where` that the row may fail, since it may rely on that.
    """
    cdef Call call
    cdef int index
    for index in range(change.sent, change.width):
        row[index].state = missing
    for call in calls:
        if not call.has_arguments(row):
            if call.target < 0:
                return UNDECIDED
            continue
        result = call.function(call.arguments.render(change, row))
        if call.target < 0:
            if not result:
                return FAILS
        elif result is None:
            row[call.target].state = IS_NULL
        else:
            change.results.append(result)
            row[call.target] = Cell(HAS_TEXT, cursor_of(result))
    return PASSES
