# cython: auto_pickle=False
"""Turns the rows of a log into events. The csv module splits them; this is compiled because it runs for every cell."""

from cpython.unicode cimport PyUnicode_AsUTF8
from libc.math cimport llround, pow
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport strtoull

from gpualloc.traces._read.events cimport MOST_STACKS, PER_THREAD_STREAM, Builder

import csv
import re
from urllib.parse import unquote

from gpualloc._base.stacks import read_cell
from gpualloc.traces._errors import TraceError, quote

cdef extern from "Python.h":
    object PyLong_FromUnicodeObject(str text, int base)     # `int`, without the cost of a call

LONGEST_LINE = 1 << 16

cdef int64_t DAY = 86400 * <int64_t>1000000
cdef double LATEST_SECOND = 1e11            # above any Unix time, and far from overflow
cdef Py_ssize_t MOST_BLANK_ROWS = 2000000   # a spreadsheet may export all of its million rows
cdef set ACTIONS = {"allocate", "free", "deallocate", "allocate failure"}
cdef set NULLS = {"(nil)", "nil", "null", "nullptr", "(null)", "0.0", "0,0", "0.00", "0,00"}
cdef set WORDS = ACTIONS | {"0", "0x0", "(nil)"}
# Digits, as a spreadsheet may show them. Not "4.000", which is 4 in one country and 4000 in another.
cdef object SIZE = re.compile(
    r"(?!\d+[.,]000$)\+?(\d{1,30}|[1-9]\d?\d?([,.'\u2019_\s])\d{3}(?:\2\d{3}){,8})(?:[.,]0+)?"
)


cdef int64_t read_size(str cell) except -1:
    if not cell.isdecimal():
        match = SIZE.fullmatch(cell)
        if match is None:
            raise TraceError(f"the size {quote(cell)} is not a whole number of bytes in plain digits")
        cell = match[1].replace(match[2] or "", "")
    try:
        return PyLong_FromUnicodeObject(cell, 10)
    except (ValueError, OverflowError):
        raise TraceError(f"the size {quote(cell)} is more than 2**63 - 1 bytes") from None


cdef uint64_t read_handle(str cell, str column) except? 0:
    try:
        return 0 if not cell.startswith("0x") and cell.lower() in NULLS else PyLong_FromUnicodeObject(cell, 16)
    except (ValueError, OverflowError):
        raise TraceError(f"the {column} {quote(cell)} is not a 64-bit hexadecimal number") from None


cdef int64_t read_time(str cell) except -2:
    """The microseconds in "[date ][[hours:]minutes:]seconds[.fraction]", or -1. Old logs put a colon for the point."""
    cdef Py_ssize_t start = len(cell)
    while start and cell[start - 1] not in " T":
        start -= 1
    cell = cell[start:]
    cdef const char* text = PyUnicode_AsUTF8(cell)
    cdef char* end
    cdef double seconds = 0, fraction
    for _ in range(3):
        seconds = seconds * 60 + strtoull(text, &end, 10)
        if end == text:
            return -1
        text = end + 1
        if end[0] != c":":
            break
    if end[0] in b":.,":
        fraction = strtoull(text, &end, 10)
        seconds += fraction / pow(10, end - text)
    return llround(seconds * 1e6) if end[0] == 0 and seconds < LATEST_SECOND else -1


cdef class RowParser:
    """Reads what is below the header. `columns` gives the place of each known column, by its name in lower case."""

    cdef Builder builder
    cdef object readline
    cdef Py_ssize_t width                   # of the header
    cdef Py_ssize_t action, pointer, size   # columns
    cdef Py_ssize_t stream, time, thread, site, stack, frames, outside  # these are -1 where there is none
    cdef Py_ssize_t needed                  # how many cells a row must have
    cdef int64_t last_time, days_passed
    cdef dict streams, stacks               # indices, by the Stream cell and by the Site and Stack cells
    cdef list cells                         # of the current row, up to the last that is not empty
    cdef uint64_t line, last_line           # where it begins and ends
    cdef bint has_line_end, has_open_quote
    cdef Py_ssize_t room                    # how many more characters it may have

    def __cinit__(self, Builder builder not None, readline, dict columns, Py_ssize_t width, uint64_t header_line):
        self.builder, self.readline, self.width = builder, readline, width
        self.action, self.pointer, self.size = columns["action"], columns["pointer"], columns["size"]
        self.stream, self.time = columns.get("stream", -1), columns.get("time", -1)
        self.thread, self.site = columns.get("thread", -1), columns.get("site", -1)
        self.stack, self.frames = columns.get("stack", -1), columns.get("frames", -1)
        self.outside = columns.get("outside", -1)
        self.needed = max(self.action, self.pointer, self.size, self.stream) + 1
        self.last_line = header_line
        self.streams, self.stacks = {}, {}

    def __iter__(self):
        return self

    def __next__(self):
        """The next line, for the csv module, which would itself take a row of any length."""
        cdef str text = self.readline(self.room + 1)
        if not text:
            self.has_open_quote = self.last_line >= self.line
            raise StopIteration
        self.last_line += 1
        self.room -= len(text)
        if self.room < 0:
            unclosed = "; is a quote left open?" if self.last_line > self.line else ""
            raise TraceError(f"the limit for a line is {LONGEST_LINE:,} characters{unclosed}")
        self.has_line_end = text[-1] in "\r\n"
        return text if self.has_line_end else text.rstrip("\0\x1a")     # a crash can leave zeros, and DOS an end mark

    def read(self, str delimiter):
        """Returns the number of the last line."""
        cdef Py_ssize_t blank_rows = 0, longest = LONGEST_LINE + len("\r\n")
        rows = csv.reader(self, delimiter=delimiter, skipinitialspace=True)
        try:
            while True:
                self.line, self.room = self.last_line + 1, longest
                self.cells = next(rows, None)
                if self.cells is None:
                    return self.last_line
                while self.cells and not self.cell(len(self.cells) - 1):
                    self.cells.pop()
                blank_rows = 0 if self.cells else blank_rows + 1
                if blank_rows > MOST_BLANK_ROWS:
                    raise TraceError(f"the limit is {MOST_BLANK_ROWS:,} blank lines in a row")
                if self.cells and self.has_line_end and not self.has_open_quote:
                    self.take_row()
                elif self.cells:
                    self.take_unended_row()
        except (TraceError, csv.Error) as error:
            raise TraceError(f"line {self.line}: {error}") from None

    cdef inline str cell(self, Py_ssize_t column):
        cdef str text = self.cells[column] if 0 <= column < len(self.cells) else ""
        return text.strip() if text and (text[0].isspace() or text[-1].isspace()) else text    # the call is slow

    cdef int take_unended_row(self) except -1:
        """A crash may have cut it anywhere."""
        cdef Py_ssize_t last = len(self.cells) - 1, known_streams = len(self.streams)
        if self.has_open_quote and self.last_line > self.line:
            raise TraceError("a quote is opened and never closed")
        cdef str ending = self.cell(last).lower()
        cdef bint is_part_of_word = ending not in WORDS and any([word.startswith(ending) for word in WORDS])
        if self.has_open_quote or last + 1 < self.needed or (last + 1 == self.needed and is_part_of_word):
            return self.builder.note("left out: the last line is cut short", self.line)
        self.take_row()
        if last in (self.size, self.pointer) or (last == self.stream and 0 < known_streams < len(self.streams)):
            self.builder.note("the last line has no line end, so its last cell may be cut short", self.line)
        return 0

    cdef int take_row(self) except -1:
        cdef str action = self.cell(self.action)
        if action not in ACTIONS:
            action = " ".join(action.lstrip("\ufeff").replace("_", " ").lower().split())
        if self.last_line > self.line:  # legal, but a stray quote would swallow rows in just this way
            self.builder.note("a quoted cell runs over several lines, which are taken as one row", self.line)
        if action not in ACTIONS and self.cell(0).startswith(("#", "```")):
            return self.builder.note("left out: a comment", self.line)
        if len(self.cells) > self.width:
            raise TraceError(f"the row has {len(self.cells)} cells, but the header has {self.width}")
        if len(self.cells) < self.needed:
            raise TraceError(f"the row has only {len(self.cells)} of the header's {self.width} cells")
        if action == "action":
            if (self.cell(self.pointer).lower(), self.cell(self.size).lower()) != ("pointer", "size"):
                raise TraceError("a second header puts the columns in another order")
            return self.builder.note("left out: the header again", self.line)
        if action not in ACTIONS:
            action = quote(self.cell(self.action))
            raise TraceError(f"the action {action} is not 'allocate', 'free', 'deallocate' or 'allocate failure'")
        cdef bint is_failure = action == "allocate failure", is_free = not is_failure and action != "allocate"
        cdef uint64_t address = 0 if is_failure else read_handle(self.cell(self.pointer), "pointer")
        cdef int64_t nbytes = read_size(self.cell(self.size))
        if self.cell(self.outside):
            try:
                self.builder.outside_bytes = max(self.builder.outside_bytes, read_size(self.cell(self.outside)))
            except TraceError:
                self.builder.note("the Outside cell is not a number of bytes, and is not used", self.line)
        self.builder.begin(self.line, self.read_moment(), self.read_stream(), 0 if is_free else self.read_stack())
        if is_failure:
            return self.builder.fail(nbytes)
        return self.builder.free(address, nbytes) if is_free else self.builder.allocate(address, nbytes)

    cdef int64_t read_moment(self) except -2:
        if self.time < 0:
            return -1
        cdef int64_t time = read_time(self.cell(self.time))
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
        cdef str cell = self.cell(self.stream)
        index = self.streams.get(cell)
        if index is None:
            handle = read_handle(cell, "stream")
            index = self.builder.stream_index(handle, self.cell(self.thread))
            if handle != PER_THREAD_STREAM:
                self.streams[cell] = index
        return index

    cdef Py_ssize_t read_stack(self) except -1:
        cdef str site = self.cell(self.site), number = self.cell(self.stack), frames = self.cell(self.frames)
        if not site:
            return 0
        key = site, number
        index = self.stacks.get(key)
        if index is None or frames:
            if number and self.frames >= 0 and not frames:
                self.builder.note("no row above gives this stack's frames; its site stands for it", self.line)
            if len(self.stacks) > MOST_STACKS:
                self.stacks.clear()     # numbers without end, for the same few stacks
            site = read_cell(site)
            stack = [unquote(frame) if "%" in frame else frame for frame in read_cell(frames).split("|") if frame]
            index = self.stacks[key] = self.builder.stack_index(site, stack or [site])
        return index
