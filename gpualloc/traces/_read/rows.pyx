# cython: auto_pickle=False
"""Parses the rows of a log. The usual spellings of a cell are read in C; the rest go to cells.py.

The csv module is too slow for a long log, even with no checks: docs/trace-formats.md has the figures.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport strlen
from posix.strings cimport strncasecmp

from gpualloc.traces._read.events cimport MOST_STACKS, Builder

from gpualloc._base.stacks import read_cell, read_frames
from gpualloc.traces._read.cells import normalize_action, parse_handle, parse_size
from gpualloc.traces._errors import TraceError, quote

cdef int64_t DAY = 86400 * <int64_t>1000000
cdef int64_t LATEST_SECOND = 100000000000   # above any Unix time, and far from overflow
cdef Py_ssize_t MOST_BLANK_ROWS = 2000000   # a spreadsheet may export all of its million rows
cdef tuple WORDS = (b"0", b"0x0", b"(nil)", b"free", b"allocate", b"deallocate", b"allocate failure")

cdef enum Kind:
    ALLOCATE
    FREE
    FAILURE
    HEADER
    UNKNOWN

cdef struct Cell:   # without the quotes and blanks around it
    const char* text
    Py_ssize_t length
    bint quoted


cdef inline bytes cell_bytes(Cell cell):
    cdef bytes text = cell.text[:cell.length]
    return text.replace(b'""', b'"') if cell.quoted else text


cdef inline bint cell_is(Cell cell, const char* word) noexcept:
    return <size_t>cell.length == strlen(word) and strncasecmp(cell.text, word, cell.length) == 0


cdef Kind kind_of(Cell cell) noexcept:
    if cell_is(cell, "allocate"):
        return ALLOCATE
    if cell_is(cell, "free") or cell_is(cell, "deallocate"):
        return FREE
    if cell_is(cell, "allocate failure"):
        return FAILURE
    return HEADER if cell_is(cell, "action") else UNKNOWN


cdef inline int64_t read_digits(const char* text, Py_ssize_t length) noexcept:
    """-1 unless there are 1 to 18 of them and nothing else."""
    cdef int64_t value = 0
    cdef Py_ssize_t index
    if not 0 < length <= 18:
        return -1
    for index in range(length):
        if not c"0" <= text[index] <= c"9":
            return -1
        value = value * 10 + (text[index] - c"0")
    return value


cdef uint64_t read_handle(Cell cell, str column) except? 0:
    cdef Py_ssize_t index, first = 2 if cell.length > 2 and cell.text[0] == c"0" and cell.text[1] in b"xX" else 0
    cdef uint64_t value = 0
    cdef char digit
    if 0 < cell.length - first <= 16:
        for index in range(first, cell.length):
            digit = cell.text[index]
            if c"0" <= digit <= c"9":
                value = value << 4 | <uint64_t>(digit - c"0")
            elif c"a" <= digit | 32 <= c"f":
                value = value << 4 | <uint64_t>((digit | 32) - c"a" + 10)
            else:
                break
        else:
            return value
    return 0 if cell_is(cell, "(nil)") else parse_handle(cell_bytes(cell), column)


cdef int64_t read_time(Cell cell) noexcept:
    """The microseconds in "[date ][[hours:]minutes:]seconds[.fraction]", or -1. Old logs put a colon for the point."""
    cdef Py_ssize_t start = cell.length, stop, index
    cdef int64_t part, seconds = 0, microseconds = 0
    cdef int colons = 0
    while start and cell.text[start - 1] not in b" T":
        start -= 1
    while True:
        stop = start
        while stop < cell.length and cell.text[stop] not in b":.,":
            stop += 1
        part = read_digits(cell.text + start, stop - start)
        if part < 0 or seconds > LATEST_SECOND or part > LATEST_SECOND:
            return -1
        seconds, start = seconds * 60 + part, stop + 1
        if stop == cell.length or cell.text[stop] != c":" or colons == 2:
            break
        colons += 1
    for index in range(start, start + 6):
        part = read_digits(cell.text + index, 1) if index < cell.length else 0
        if part < 0:
            return -1
        microseconds = microseconds * 10 + part
    return seconds * 1000000 + microseconds


cdef class RowParser:
    """Takes the bytes below the header, in pieces of any size."""

    cdef Builder builder
    cdef char delimiter
    cdef Py_ssize_t longest_line
    cdef Py_ssize_t width                   # of the header
    cdef Py_ssize_t action, pointer, size   # columns
    cdef Py_ssize_t stream, time, thread, site, stack, frames, outside  # these are -1 where there is none
    cdef Py_ssize_t needed                  # how many cells a row must have
    cdef bytes rest                         # an unfinished row
    cdef uint64_t line                      # where the current row begins
    cdef Py_ssize_t blank_rows              # in a row
    cdef int64_t last_time, days_passed
    cdef dict streams, stacks               # indices, by handle and by the Site and Stack cells
    cdef bytearray cell_memory
    cdef Cell* cells                        # the rest is about the current row
    cdef Py_ssize_t cell_count              # up to the last that is not empty
    cdef Py_ssize_t line_count

    def __cinit__(self, Builder builder not None, str delimiter, dict columns, Py_ssize_t width,
                  uint64_t header_line, Py_ssize_t longest_line):
        self.builder = builder
        self.delimiter = ord(delimiter)
        self.longest_line = longest_line
        self.width = width
        self.action, self.pointer, self.size = columns["action"], columns["pointer"], columns["size"]
        self.stream, self.time = columns.get("stream", -1), columns.get("time", -1)
        self.thread, self.site = columns.get("thread", -1), columns.get("site", -1)
        self.stack, self.frames = columns.get("stack", -1), columns.get("frames", -1)
        self.outside = columns.get("outside", -1)
        self.needed = max(self.action, self.pointer, self.size, self.stream) + 1
        self.rest = b""
        self.line = header_line + 1
        self.streams, self.stacks = {}, {}
        self.cell_memory = bytearray(width * sizeof(Cell))
        self.cells = <Cell*><char*>self.cell_memory

    def feed(self, bytes piece not None):
        cdef bytes text = self.rest + piece
        cdef const char* position = text
        cdef const char* end = position + len(text)
        cdef const char* following
        try:
            while True:
                following = self.split(position, end)
                if (end if following == NULL else following) - position > self.longest_line + 2:
                    unclosed = "; is a quote left open?" if self.line_count > 1 else ""
                    raise TraceError(f"the limit for a line is {self.longest_line:,} bytes{unclosed}")
                if following == NULL:
                    break
                self.take_row()
                self.line += self.line_count
                position = following
        except TraceError as error:
            raise TraceError(f"line {self.line}: {error}") from None
        self.rest = position[:end - position]

    def finish(self):
        """Takes a last row that has no line end, if it is whole. Returns the number of the last line."""
        if self.rest.endswith(b"\r"):
            self.feed(b"\n")
        cdef bytes text = self.rest.rstrip(b"\0\x1a") + b"\n"     # a crash can leave zeros, and DOS an end mark
        cdef const char* position = text
        cdef bint is_whole = self.split(position, position + len(text)) != NULL
        if self.line_count > 2:
            raise TraceError(f"line {self.line}: a quote is opened and never closed")
        if is_whole and self.cell_count == 0:
            return self.line - 1
        if not is_whole or self.cell_count < self.needed or self.ends_within_a_word():
            self.builder.note("left out: the last line is cut short", self.line)
            return self.line
        cdef Py_ssize_t last = self.cell_count - 1, known_streams = len(self.streams)
        line, self.rest = self.line, b""
        self.feed(text)
        if last in (self.size, self.pointer) or (last == self.stream and 0 < known_streams < len(self.streams)):
            self.builder.note("the last line has no line end, so its last cell may be cut short", line)
        return line

    cdef bint ends_within_a_word(self) except -1:
        if self.cell_count != self.needed:
            return False
        cdef bytes cell = cell_bytes(self.cells[self.needed - 1]).lower()
        return cell not in WORDS and any([word.startswith(cell) for word in WORDS])

    cdef const char* split(self, const char* position, const char* end) noexcept:
        """Finds the cells of one row. Returns where the next begins, or NULL if this one runs past `end`."""
        cdef Cell cell
        cdef const char* stop
        cdef Py_ssize_t column = 0
        cdef char delimiter = self.delimiter
        self.cell_count = 0
        self.line_count = 1
        while True:
            while position < end and position[0] in b" \t" and position[0] != delimiter:
                position += 1
            cell.quoted = position < end and position[0] == c'"'
            cell.text = position = position + cell.quoted
            if cell.quoted:
                position = self.closing_quote(position, end)
            stop = position
            while position < end and position[0] != delimiter and position[0] not in b"\r\n":
                position += 1
            if position == end:
                return NULL
            cell.length = position - cell.text
            while cell.length and cell.text[cell.length - 1] in b" \t":
                cell.length -= 1
            if cell.quoted and cell.text + cell.length == stop + 1:     # otherwise the stray text stays, to be refused
                cell.length -= 1
            if column < self.width:
                self.cells[column] = cell
            column += 1
            if cell.length:
                self.cell_count = column
            if position[0] == c"\n":
                return position + 1
            if position[0] == c"\r":
                if position + 1 == end:     # a line feed may follow in the next piece
                    return NULL
                return position + 1 + (position[1] == c"\n")
            position += 1

    cdef const char* closing_quote(self, const char* position, const char* end) noexcept:
        while position < end:
            if position[0] == c'"':
                if position + 1 == end or position[1] != c'"':
                    break
                position += 1
            self.line_count += position[0] == c"\n"
            position += 1
        return position

    cdef int take_row(self) except -1:
        if self.cell_count == 0:
            self.blank_rows += 1
            if self.blank_rows > MOST_BLANK_ROWS:
                raise TraceError(f"the limit is {MOST_BLANK_ROWS:,} blank lines in a row")
            return 0
        self.blank_rows = 0
        if self.line_count > 1:     # legal, but a stray quote would swallow rows in just this way
            self.builder.note("a quoted cell runs over several lines, which are taken as one row", self.line)
        if self.cells[0].length and self.cells[0].text[0] == c"#" and self.read_kind() == UNKNOWN:
            return self.builder.note("left out: a comment", self.line)
        if self.cell_count > self.width:
            raise TraceError(f"the row has {self.cell_count} cells, but the header has {self.width}")
        if self.cell_count < self.needed:
            raise TraceError(f"the row has only {self.cell_count} of the header's {self.width} cells")
        cdef Kind kind = self.read_kind()
        if kind == HEADER:
            return self.take_header()
        if kind == UNKNOWN:
            action = quote(cell_bytes(self.cells[self.action]))
            raise TraceError(f"the action {action} is not 'allocate', 'free', 'deallocate' or 'allocate failure'")
        cdef uint64_t address = 0 if kind == FAILURE else read_handle(self.cells[self.pointer], "pointer")
        cdef int64_t nbytes = read_digits(self.cells[self.size].text, self.cells[self.size].length)
        if nbytes < 0:
            nbytes = parse_size(cell_bytes(self.cells[self.size]))
        if self.has(self.outside):
            self.read_outside()
        self.builder.begin(self.line, self.read_moment(), self.read_stream(), 0 if kind == FREE else self.read_stack())
        if kind == ALLOCATE:
            return self.builder.allocate(address, nbytes)
        return self.builder.free(address, nbytes) if kind == FREE else self.builder.fail(nbytes)

    cdef int take_header(self) except -1:
        names = [normalize_action(cell_bytes(self.cells[column])) for column in (self.pointer, self.size)]
        if names != [b"pointer", b"size"]:
            raise TraceError("a second header puts the columns in another order")
        return self.builder.note("left out: the header again", self.line)

    cdef Kind read_kind(self) except? UNKNOWN:
        if self.action >= self.cell_count:
            return UNKNOWN
        cdef Kind kind = kind_of(self.cells[self.action])
        if kind != UNKNOWN:
            return kind
        cdef bytes word = normalize_action(cell_bytes(self.cells[self.action]))
        return kind_of(Cell(word, len(word), False))

    cdef int64_t read_moment(self) except -2:
        if self.time < 0:
            return -1
        cdef int64_t time = read_time(self.cells[self.time]) if self.time < self.cell_count else -1
        if time < 0:
            self.builder.note("the time cannot be read; the row is used, with the time of the one before", self.line)
            return -1
        if time < self.last_time - DAY // 2:    # a log gives only the time of day
            self.days_passed += 1
        elif self.days_passed and self.last_time < 1000000 and DAY - 1000000 < time < DAY:
            return -1   # another thread's row, from just before midnight
        self.last_time = time
        return time + min(self.days_passed, 100000) * DAY

    cdef Py_ssize_t read_stream(self) except -1:
        if self.stream < 0:
            return 0
        cdef uint64_t handle = read_handle(self.cells[self.stream], "stream")
        key, thread = handle, ""
        if handle == 2 and 0 <= self.thread < self.cell_count:  # a different stream on each thread
            key = thread = cell_bytes(self.cells[self.thread]).decode(errors="replace")
        index = self.streams.get(key)
        if index is None:
            index = self.streams[key] = self.builder.stream_index(handle, thread)
        return index

    cdef inline bint has(self, Py_ssize_t column) noexcept:
        return 0 <= column < self.cell_count and self.cells[column].length

    cdef bytes text_of(self, Py_ssize_t column):
        return cell_bytes(self.cells[column]) if self.has(column) else b""

    cdef int read_outside(self) except -1:
        try:
            self.builder.outside_bytes = max(self.builder.outside_bytes, parse_size(self.text_of(self.outside)))
        except TraceError:
            self.builder.note("the Outside cell is not a number of bytes, and is not used", self.line)
        return 0

    cdef Py_ssize_t read_stack(self) except -1:
        if not self.has(self.site):
            return 0
        key = self.text_of(self.site), self.text_of(self.stack)
        index = self.stacks.get(key)
        if index is None or self.has(self.frames):
            site = read_cell(key[0].decode(errors="replace"))
            if key[1] and self.frames >= 0 and not self.has(self.frames):
                self.builder.note("no row above gives this stack's frames; its site stands for it", self.line)
            stack = read_frames(self.text_of(self.frames).decode(errors="replace")) or (site,)
            if len(self.stacks) > MOST_STACKS:
                self.stacks.clear()     # numbers without end, for the same few stacks
            index = self.stacks[key] = self.builder.stack_index(site, stack)
        return index
