"""The spellings of a log's cells that no allocator writes, but that spreadsheets and scripts do."""

import re

from gpualloc._base.sizes import LARGEST_SIZE
from gpualloc.traces._errors import TraceError, quote

_NULL = {"(nil)", "nil", "null", "nullptr", "(null)"}
_WHOLE = re.compile(r"\+?([0-9]{1,30})(?:[.,](?:00?|0{4,}))?")  # "4.000" is 4 in one country and 4000 in another
_GROUPED = re.compile("[1-9][0-9]{0,2}([,.'\u2019 _\xa0\u202f])[0-9]{3}(?:\\1[0-9]{3}){0,8}")


def parse_size(cell: bytes) -> int:
    text = _text(cell)
    if whole := _WHOLE.fullmatch(text):
        nbytes = int(whole[1])
    elif _GROUPED.fullmatch(text) and not re.fullmatch(r"\d+[.,]000", text):
        nbytes = int(re.sub(r"\D", "", text))
    else:
        raise TraceError(f"the size {quote(cell)} is not a whole number of bytes in plain digits")
    if nbytes > LARGEST_SIZE:
        raise TraceError(f"the size {quote(cell)} is more than 2**63 - 1 bytes")
    return nbytes


def parse_handle(cell: bytes, column: str) -> int:
    text = _text(cell)
    if text.lower() in _NULL:
        return 0
    if re.fullmatch(r"(?:0[xX])?0*[0-9a-fA-F]{1,16}|0[.,]0+", text):
        return int(re.split("[.,]", text)[0], 16)
    raise TraceError(f"the {column} {quote(cell)} is not a 64-bit hexadecimal number")


def normalize_action(cell: bytes) -> bytes:
    return " ".join(_text(cell).lstrip("\ufeff").replace("_", " ").lower().split()).encode()


def _text(cell: bytes) -> str:
    try:
        return cell.decode().strip()
    except UnicodeDecodeError:
        return cell.decode("cp1252", "replace").strip()
