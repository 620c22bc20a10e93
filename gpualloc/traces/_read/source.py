"""A file's bytes, unpacked, in bounded pieces. The format is told from the content, never from the name."""

import bz2
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator

from gpualloc._base.sizes import format_size
from gpualloc.traces._errors import TraceError

Progress = Callable[[float], None]  # called with the share that is done, from 0 to 1

_PIECE_BYTES = 1 << 18
_PROJECT_AFTER_BYTES = 1 << 27
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive (or a spreadsheet, or a torch.save file): give the log or snapshot itself",
    b"\x28\xb5\x2f\xfd": "packed with zstd: unpack it first, or use gzip or xz",
}


class Source:
    def __init__(self, file: io.BufferedReader, progress: Progress | None) -> None:
        self.cut_short = False  # a packed file ended before its end marker
        self._file = file
        self._size = os.fstat(file.fileno()).st_size if file.seekable() else 0
        self._progress = progress
        self._unpacked = _unpacker(file)
        self.head = b""  # enough of the start to tell the format
        while len(self.head) < 4 and (piece := self._read()):
            self.head += piece
        if self.cut_short and not self.head:
            raise TraceError("the packed file is cut short before any of its data")

    def pieces(self, limit: int, what: str) -> Iterator[bytes]:
        """Everything, once. Refuses a file that unpacks to more than `limit` as soon as that is clear."""
        piece, total = self.head, 0
        while piece:
            total += len(piece)
            done = min(self._file.tell() / self._size, 1.0) if self._size else 1.0
            heading_past = total > _PROJECT_AFTER_BYTES and total > 2 * limit * done
            if max(total, self._size) > limit or heading_past:
                raise TraceError(f"the file unpacks to more than {format_size(limit)}, the limit for {what}")
            if self._progress and self._size:
                self._progress(done)
            yield piece
            piece = self._read()

    def _read(self) -> bytes:
        try:
            return self._unpacked.read1(_PIECE_BYTES)  # unlike `read`, it loses nothing that precedes an error
        except EOFError:
            self.cut_short = True
            return b""
        except (lzma.LZMAError, zlib.error, OSError) as error:
            if getattr(error, "errno", None) is not None:
                raise
            raise TraceError(f"the packed data is damaged ({error})") from None


def _unpacker(file: io.BufferedReader) -> io.BufferedIOBase:
    magic = file.peek(6)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if magic.startswith(b"BZh"):
        return bz2.BZ2File(file)
    if magic[:4] in _OTHER_FORMATS:
        raise TraceError(f"the file is {_OTHER_FORMATS[magic[:4]]}")
    return file
