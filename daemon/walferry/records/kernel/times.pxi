# Dates, times and timestamps, from PostgreSQL's ISO style in UTC to ISO 8601 or to a count of units.

cdef int64_t MICROS_PER_DAY = 86_400_000_000


cdef struct Clock:
    Cursor text  # hh:mm:ss
    Cursor fraction
    int64_t micros


cdef struct Moment:
    int64_t year  # 0 is 1 BC
    int month
    int day
    bint has_clock
    Clock clock


cdef int read_clock(Cursor* text, Clock* clock) except -1 nogil:
    cdef Cursor digits
    cdef int index
    clock.text = text[0]
    clock.micros = read_digits(text, 2, 2)
    for index in range(2):
        expect(text, c':')
        clock.micros = clock.micros * 60 + read_digits(text, 2, 2)
    clock.text.end = text.at
    accept(text, c'.')
    digits = clock.fraction = read_digit_run(text)
    for index in range(6):
        clock.micros = clock.micros * 10 + read_digits(&digits, 0, 1)
    if clock.micros > MICROS_PER_DAY:
        malformed("a time after the end of the day")
    return expect_end(&digits)


cdef int read_moment(Cursor text, Moment* moment) except -1 nogil:
    moment.year = read_digits(&text, 4, 7)
    expect(&text, c'-')
    moment.month = read_digits(&text, 2, 2)
    expect(&text, c'-')
    moment.day = read_digits(&text, 2, 2)
    moment.clock.micros = 0
    cdef Cursor ahead = text
    moment.has_clock = accept(&ahead, c' ') and at_digit(&ahead)
    if moment.has_clock:
        text = ahead
        read_clock(&text, &moment.clock)
        accept_word(&text, b"+00", 3)
    if accept_word(&text, b" BC", 3):
        moment.year = 1 - moment.year
    return expect_end(&text)


cdef int write_moment_text(Buffer out, Cursor text, Dialect dialect, int places, bint zoned) except -1 nogil:
    """`places` is the least number of decimal places that the seconds get."""
    cdef Moment moment
    cdef Py_ssize_t given, _
    read_moment(text, &moment)
    cdef Py_ssize_t start = out.open_string(dialect)
    if not 0 <= moment.year <= 9999:
        out.put_byte(c'-' if moment.year < 0 else c'+')
    out.put_digits(-moment.year if moment.year < 0 else moment.year, 4)
    out.put_byte(c'-')
    out.put_digits(moment.month, 2)
    out.put_byte(c'-')
    out.put_digits(moment.day, 2)
    if moment.has_clock:
        out.put_byte(c'T')
        out.put_rest(moment.clock.text)
        given = left(&moment.clock.fraction)
        if given or places:
            out.put_byte(c'.')
        out.put_rest(moment.clock.fraction)
        for _ in range(given, places):
            out.put_byte(c'0')
    if zoned:
        out.put_byte(c'Z')
    return out.close_string(start, dialect)


cdef int64_t days_since_1970(const Moment* moment) noexcept nogil:
    # Years that start in March end with their leap day. Moving them on by whole 400-year cycles keeps
    # every division positive.
    cdef int64_t cycles = 25_001
    cdef int64_t year = moment.year - (moment.month <= 2) + cycles * 400
    cdef int64_t month = (moment.month + 9) % 12
    cdef int64_t days = year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5
    return days + moment.day - 719_469 - cycles * 146_097


cdef int write_moment_count(Buffer out, Cursor text, Dialect dialect, int64_t unit) except -1 nogil:
    """Whole units since 1970, with `unit` in microseconds. Returns 0 if they reach the count for infinity."""
    cdef Moment moment
    read_moment(text, &moment)
    cdef int64_t days = days_since_1970(&moment)
    cdef int64_t per_day = MICROS_PER_DAY // unit
    cdef int64_t within_day = moment.clock.micros // unit
    if not INT64_MIN // per_day <= days <= (INT64_MAX - 1 - within_day) // per_day:
        return 0
    out.put_integer(days * per_day + within_day, dialect)
    return 1


cdef int write_clock_count(Buffer out, Cursor text, Dialect dialect, int64_t unit) except -1 nogil:
    cdef Clock clock
    read_clock(&text, &clock)
    expect_end(&text)
    return out.put_integer(clock.micros // unit, dialect)
