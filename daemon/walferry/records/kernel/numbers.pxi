# Booleans, integers, floats and decimals. NaN and the infinities never get here: a converter looks them up.

cdef enum:
    FLOAT_DIGITS = 17  # the most that a shortest float has
    FLOAT_LENGTH = 63  # well above the characters that any writer needs for one
    INT64_DIGITS = 18  # any number of this many digits fits
    SMALLEST_NORMAL_EXPONENT = -38  # of a float4


cdef struct Number:
    bint negative
    Cursor whole
    Cursor fraction
    int exponent


cdef int read_number(Cursor text, Number* number) except -1 nogil:
    cdef bint small
    number.negative = accept(&text, c'-')
    number.whole = read_digit_run(&text)
    accept(&text, c'.')
    number.fraction = read_digit_run(&text)
    number.exponent = 0
    if accept(&text, c'e'):
        small = accept(&text, c'-')
        accept(&text, c'+')
        number.exponent = read_digits(&text, 1, 3) * (-1 if small else 1)
    if not left(&number.whole):
        malformed("a number without digits")
    return expect_end(&text)


cdef int write_boolean(Buffer out, Cursor text, Dialect dialect) except -1 nogil:
    cdef bint true = accept(&text, c't')
    if not true:
        expect(&text, c'f')
    expect_end(&text)
    if is_binary(dialect):
        return out.put_byte(true)
    return out.put(b"true", 4) if true else out.put(b"false", 5)


cdef int write_integer(Buffer out, Cursor text, Dialect dialect) except -1 nogil:
    cdef Cursor whole = text
    cdef bint negative = accept(&text, c'-')
    cdef bint is_json = not is_binary(dialect) and peek(&text) != c'0'
    cdef uint64_t magnitude = read_digits(&text, 1, INT64_DIGITS)
    if left(&text):
        magnitude = magnitude * 10 + read_digits(&text, 1, 1)
    expect_end(&text)
    if magnitude > <uint64_t>INT64_MAX + negative:
        malformed("an integer of more than 64 bits")
    if is_json:
        return out.put_rest(whole)
    return out.put_integer(<int64_t>(0 - magnitude if negative else magnitude), dialect)


cdef inline bint is_spelt_as_java_would(const Number* number) noexcept nogil:
    """For one without an exponent. Most are: those from 1 to ten million that have a fraction."""
    cdef Py_ssize_t whole = left(&number.whole), fraction = left(&number.fraction)
    if whole > 7 or not 0 < fraction <= FLOAT_DIGITS - whole:
        return False
    return peek(&number.whole) != c'0' and number.fraction.end[-1] != c'0'


cdef int write_json_float(Buffer out, Number* number) except -1 nogil:
    """Keeps the digits of a shortest form, and spells them as Java does: 100.0, 0.001, 1.0E7."""
    cdef uint8_t digits[FLOAT_DIGITS]
    cdef int count = 0
    cdef uint8_t digit
    cdef Py_ssize_t point = left(&number.whole) + number.exponent  # how many digits precede the point
    while left(&number.whole) or left(&number.fraction):
        digit = read_byte(&number.whole if left(&number.whole) else &number.fraction)
        if digit == c'0' and count == 0:
            point -= 1
        elif count < FLOAT_DIGITS:
            digits[count] = digit
            count += 1
        elif digit != c'0':
            malformed("a float with too many digits")
    while count and digits[count - 1] == c'0':
        count -= 1

    if number.negative:
        out.put_byte(c'-')
    if count == 0:
        return out.put(b"0.0", 3)
    if -2 <= point <= 0:
        out.put(b"0.00", 2 - point)
        return out.put(digits, count)
    cdef bint scientific = not 1 <= point <= 7
    cdef int before = 1 if scientific else point
    while count <= before:
        digits[count] = c'0'
        count += 1
    out.put(digits, before)
    out.put_byte(c'.')
    out.put(digits + before, count - before)
    if scientific:
        out.put_byte(c'E')
        out.put_integer(point - 1, Dialect.JSON)
    return 0


cdef int put_little_endian(Buffer out, uint64_t bits, int size) except -1 nogil:
    cdef int index
    for index in range(size):
        out.put_byte(<uint8_t>(bits >> 8 * index))
    return 0


cdef double float_of(Cursor text, bint single) noexcept nogil:
    """`text` has at most FLOAT_LENGTH characters."""
    cdef char terminated[FLOAT_LENGTH + 1]
    memcpy(terminated, text.at, left(&text))
    terminated[left(&text)] = 0
    return strtof(terminated, NULL) if single else strtod(terminated, NULL)


cdef int write_float(Buffer out, Cursor text, Dialect dialect, bint single) except -1 nogil:
    cdef Number number
    cdef char rounded[FLOAT_LENGTH]
    cdef uint32_t narrow_bits
    cdef uint64_t wide_bits
    read_number(text, &number)
    if not is_binary(dialect) and number.fraction.end == text.end and is_spelt_as_java_would(&number):
        return out.put_rest(text)
    if not is_binary(dialect) and (number.exponent > SMALLEST_NORMAL_EXPONENT or left(&number.fraction)):
        return write_json_float(out, &number)
    if left(&text) > FLOAT_LENGTH:
        malformed("a float with too many digits")
    cdef double wide = float_of(text, single)
    cdef float narrow = wide
    if not is_binary(dialect):
        # Java writes the nearest two digits, and only this close to zero can the second be other than 0.
        read_number(cursor_over(rounded, snprintf(rounded, FLOAT_LENGTH, "%.1e", wide)), &number)
        return write_json_float(out, &number)
    if single:
        memcpy(&narrow_bits, &narrow, 4)
        return put_little_endian(out, narrow_bits, 4)
    memcpy(&wide_bits, &wide, 8)
    return put_little_endian(out, wide_bits, 8)


cdef int write_large_decimal(Buffer out, Number* number, Dialect dialect, int scale) except -1 with gil:
    out.took_gil = True
    digits = rest_of(number.whole) + rest_of(number.fraction).ljust(scale, b"0")
    large = int(Decimal(digits.decode()))  # int() alone refuses thousands of digits
    data = twos_complement(-large if number.negative else large)
    return write_binary(out, cursor_of(data), dialect)


cdef int write_decimal(Buffer out, Cursor text, Dialect dialect, int scale) except -1 nogil:
    """The value times 10**scale, in the fewest bytes of big-endian two's complement."""
    cdef Number number
    cdef uint8_t packed[8]
    cdef int64_t unscaled
    cdef int index, start = 0
    read_number(text, &number)
    if number.exponent or left(&number.fraction) > scale:
        malformed("a numeric with more decimal places than its type has")
    if left(&number.whole) + scale > INT64_DIGITS:
        return write_large_decimal(out, &number, dialect, scale)

    unscaled = read_digits(&number.whole, 1, INT64_DIGITS)
    for index in range(scale):
        unscaled = unscaled * 10 + read_digits(&number.fraction, 0, 1)
    if number.negative:
        unscaled = -unscaled
    for index in range(8):
        packed[index] = <uint8_t>(<uint64_t>unscaled >> 8 * (7 - index))
    while start < 7 and packed[start] == (0xFF if packed[start + 1] & 0x80 else 0):
        start += 1
    return write_binary(out, cursor_over(packed + start, 8 - start), dialect)


cpdef bytes twos_complement(number):
    return number.to_bytes((~number if number < 0 else number).bit_length() // 8 + 1, "big", signed=True)


def json_float(bytes text not None):
    cdef Buffer out = Buffer()
    write_float(out, cursor_of(text), Dialect.JSON, False)
    return out.contents()
