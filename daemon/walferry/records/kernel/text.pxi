# Strings and binary values. Keys choose partitions, so JSON is escaped byte for byte as Debezium escapes it.

cdef const char* HEX_DIGITS = b"0123456789ABCDEF"
cdef const char* BASE64_DIGITS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
cdef uint64_t EACH_BYTE = 0x0101010101010101ULL
cdef uint64_t HIGH_BITS = 0x8080808080808080ULL


cdef enum:
    STRING_PIECE = 4096


cdef inline bint is_printable(uint64_t word) noexcept nogil:
    """A subtraction borrows, and so sets the high bit, in any byte that is below what is subtracted."""
    return not (word | (word - EACH_BYTE * 0x20)) & HIGH_BITS


cdef inline bint has_quote_or_backslash(uint64_t word) noexcept nogil:
    """For eight printable characters."""
    return (((word ^ EACH_BYTE * c'"') - EACH_BYTE) | ((word ^ EACH_BYTE * c'\\') - EACH_BYTE)) & HIGH_BITS != 0


cdef inline Cursor read_plain_run(Cursor* text) noexcept nogil:
    """The ASCII characters, from here on, that JSON takes as they are."""
    cdef Cursor run = text[0]
    cdef uint64_t word
    while left(text) >= 8:
        memcpy(&word, text.at, 8)
        if not is_printable(word) or has_quote_or_backslash(word):
            break
        text.at += 8
    while 0x20 <= peek(text) < 0x80 and peek(text) != c'"' and peek(text) != c'\\':
        text.at += 1
    run.end = text.at
    return run


cdef int read_character(Cursor* text) except -1 nogil:
    """One character of UTF-8."""
    cdef int code = read_byte(text)
    cdef int following, byte, smallest
    if code < 0x80:
        return code
    following = 1 if code < 0xE0 else 2 if code < 0xF0 else 3
    smallest = 0x80 if following == 1 else 0x800 if following == 2 else 0x10000
    cdef bint valid = 0xC0 <= code < 0xF8 and left(text) >= following
    code &= 0x3F >> following
    while valid and following:
        byte = read_byte(text)
        valid = byte & 0xC0 == 0x80
        code = code << 6 | byte & 0x3F
        following -= 1
    if not valid or not smallest <= code <= 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        malformed("text that is not UTF-8")
    return code


cdef int put_unicode_escape(Buffer out, int code) except -1 nogil:
    cdef int shift
    out.put(b"\\u", 2)
    for shift in range(12, -1, -4):
        out.put_byte(HEX_DIGITS[code >> shift & 0xF])
    return 0


cdef struct Spelling:
    uint8_t letters[2]
    uint8_t size  # zero for a byte that begins a longer character, or needs a longer escape


cdef Spelling SPELLINGS[256]


cdef int spell_ascii() except -1:
    cdef bytes letters
    for code in range(0x80):
        letters = json.dumps(chr(code), ensure_ascii=False)[1:-1].encode()
        if len(letters) <= 2:
            SPELLINGS[code].size = len(letters)
            memcpy(SPELLINGS[code].letters, <const char*>letters, len(letters))
    return 0


spell_ascii()


cdef inline uint8_t* spell(uint8_t* target, uint8_t byte) noexcept nogil:
    """It has no branch, since the quotes of a document lie where no processor can predict them."""
    cdef Spelling spelling = SPELLINGS[byte]
    memcpy(target, spelling.letters, 2)
    return target + spelling.size


cdef inline int write_ascii(Buffer out, Cursor* text) except -1 nogil:
    """Goes on for one piece at most, or until a byte that has no spelling."""
    cdef Cursor piece = cursor_over(text.at, min(left(text), <Py_ssize_t>STRING_PIECE))
    cdef uint64_t word
    cdef int index
    out.reserve(2 * left(&piece))
    cdef uint8_t* target = out.data + out.size
    while left(&piece) >= 8:
        memcpy(&word, piece.at, 8)
        if not is_printable(word):
            break
        if has_quote_or_backslash(word):
            for index in range(8):
                target = spell(target, piece.at[index])
        else:
            memcpy(target, &word, 8)
            target += 8
        piece.at += 8
    for index in range(min(left(&piece), 8)):
        if not SPELLINGS[piece.at[0]].size:
            break
        target = spell(target, piece.at[0])
        piece.at += 1
    out.size, text.at = target - out.data, piece.at
    return 0


cdef int write_other_character(Buffer out, Cursor* text) except -1 nogil:
    cdef const uint8_t* start = text.at
    cdef int code = read_character(text)
    if code < 0x20:
        return put_unicode_escape(out, code)
    if code > 0xFFFF:
        put_unicode_escape(out, 0xD800 + (code - 0x10000 >> 10))
        return put_unicode_escape(out, 0xDC00 + (code & 0x3FF))
    return out.put(start, text.at - start)


cdef int write_json_string(Buffer out, Cursor text) except -1 nogil:
    out.put_byte(c'"')
    while left(&text):
        if SPELLINGS[peek(&text)].size:
            write_ascii(out, &text)
        else:
            write_other_character(out, &text)
    return out.put_byte(c'"')


cdef int write_string(Buffer out, Cursor text, Dialect dialect) except -1 nogil:
    if not is_binary(dialect):
        return write_json_string(out, text)
    out.put_varint(left(&text), dialect)
    out.put_rest(text)
    read_plain_run(&text)
    while left(&text):
        read_character(&text)
        read_plain_run(&text)
    return 0


cdef int put_base64(Buffer out, Cursor data) except -1 nogil:
    cdef uint8_t group[3]
    cdef uint8_t* target
    cdef int size
    while left(&data):
        size = min(3, left(&data))
        group[1] = group[2] = 0
        memcpy(group, take(&data, size), size)
        target = out.extend(4)
        target[0] = BASE64_DIGITS[group[0] >> 2]
        target[1] = BASE64_DIGITS[(group[0] << 4 | group[1] >> 4) & 0x3F]
        target[2] = BASE64_DIGITS[(group[1] << 2 | group[2] >> 6) & 0x3F] if size > 1 else c'='
        target[3] = BASE64_DIGITS[group[2] & 0x3F] if size > 2 else c'='
    return 0


cdef int write_binary(Buffer out, Cursor data, Dialect dialect) except -1 nogil:
    if is_binary(dialect):
        out.put_varint(left(&data), dialect)
        return out.put_rest(data)
    out.put_byte(c'"')
    put_base64(out, data)
    return out.put_byte(c'"')


cdef uint8_t NIBBLES[256]
NIBBLES[:] = [b"0123456789abcdef".find(byte) & 0xFF for byte in range(256)]


cdef enum:
    BYTEA_PIECE = 768  # a multiple of three, so that only the last piece's base64 is padded


cdef int write_bytea(Buffer out, Cursor text, Dialect dialect) except -1 nogil:
    cdef uint8_t piece[BYTEA_PIECE]
    cdef const uint8_t* digits
    cdef int index, size
    cdef uint8_t high, low
    expect(&text, c'\\')
    expect(&text, c'x')
    if is_binary(dialect):
        out.put_varint(left(&text) // 2, dialect)
    else:
        out.put_byte(c'"')
    while left(&text) > 1:
        size = min(<Py_ssize_t>BYTEA_PIECE, left(&text) // 2)
        digits = take(&text, 2 * size)
        for index in range(size):
            high, low = NIBBLES[digits[2 * index]], NIBBLES[digits[2 * index + 1]]
            if high | low > 0xF:
                malformed("a bytea that is not in hexadecimal")
            piece[index] = high << 4 | low
        if is_binary(dialect):
            out.put(piece, size)
        else:
            put_base64(out, cursor_over(piece, size))
    expect_end(&text)
    return 0 if is_binary(dialect) else out.put_byte(c'"')


def json_string(bytes text not None):
    cdef Buffer out = Buffer()
    write_json_string(out, cursor_of(text))
    return out.contents()
