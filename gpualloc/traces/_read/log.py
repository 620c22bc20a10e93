"""Reads RMM's log format: finds the encoding and the header, and hands the rows to the compiled parser."""

import codecs
import csv
import itertools
import re

from gpualloc.traces._errors import TraceError, quote
from gpualloc.traces._read.events import Builder
from gpualloc.traces._read.rows import RowParser
from gpualloc.traces._read.source import Source

LARGEST_LOG = 16 << 30
LONGEST_LINE = 1 << 16

_HEADER_WITHIN_LINES = 100
_DELIMITERS = ",;\t|"
_REQUIRED = ("action", "pointer", "size")
_COLUMNS = (*_REQUIRED, "stream", "time", "thread", "site", "stack", "frames", "outside")
_LINE = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n|\Z)")


def read_log(source: Source, builder: Builder) -> None:
    pieces = source.pieces(LARGEST_LOG, "a log")
    if source.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # what PowerShell and Excel call Unicode
        pieces = (text.encode() for text in codecs.iterdecode(pieces, "utf-16", "replace"))
    head = bytearray()
    for piece in pieces:
        head += piece
        if len(head) > 4 * LONGEST_LINE:
            break
    parser, rows = _find_header(bytes(head).removeprefix(codecs.BOM_UTF8), builder)
    for piece in itertools.chain([rows], pieces):
        parser.feed(piece)
    last_line = parser.finish()
    if source.cut_short:
        builder.note("the packed file is cut short; what followed is lost", last_line)


def _find_header(head: bytes, builder: Builder) -> tuple[RowParser, bytes]:
    """A parser for the rows, and the rest of `head`."""
    if len(head) <= LONGEST_LINE and not head.strip():
        raise TraceError("the file is empty")
    problem = None
    for number, line in enumerate(itertools.islice(_LINE.finditer(head), _HEADER_WITHIN_LINES), 1):
        if len(line[1]) > LONGEST_LINE:
            raise TraceError(f"line {number}: the limit for a line is {LONGEST_LINE:,} bytes")
        text = line[1].decode(errors="replace").replace("\0", "\ufffd")
        delimiter, names = max(((each, _names(text, each)) for each in _DELIMITERS), key=lambda pair: _known(pair[1]))
        missing = [name for name in _REQUIRED if name not in names]
        if not missing:
            columns = {name: names.index(name) for name in _COLUMNS if name in names}
            for name in columns:
                if names.count(name) > 1:
                    raise TraceError(f"line {number}: the header has two columns named {name.title()}")
            if "stream" not in columns:
                builder.note("the header has no Stream column; every row is taken as on the default stream", number)
            return RowParser(builder, delimiter, columns, len(names), number, LONGEST_LINE), head[line.end() :]
        if _known(names) > 1:
            problem = problem or f"line {number}: the header has no {missing[0].title()} column"
        elif any(names):
            builder.note("left out: text above the header", number)
    raise TraceError(
        problem
        or f"line 1: {quote(head.splitlines()[0])} begins neither a PyTorch snapshot nor an RMM log, which has a "
        f"header such as Thread,Time,Action,Pointer,Size,Stream in its first {_HEADER_WITHIN_LINES} lines"
    )


def _names(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells]


def _known(names: list[str]) -> int:
    return len(set(names).intersection(_COLUMNS))
