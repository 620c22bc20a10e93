"""Sizes as people write them, and as they read them."""

import operator
import re
from typing import SupportsIndex

Size = SupportsIndex | str

LARGEST_SIZE = 2**63 - 1

_SIZE_TEXT = r"\s*(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(%|[kmgtp]i?b|b|)\s*"
_PREFIXES = "kmgtp"


def parse_size(value: Size, name: str, card_bytes: int | None = None) -> int:
    """The bytes that the setting `name` stands for. A percentage is of `card_bytes`, and needs it."""
    if isinstance(value, str):
        nbytes = _parse_text(value, name, card_bytes)
    elif isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer or text such as '8GiB', not {type(value).__name__}")
    else:
        nbytes = operator.index(value)
    if not 0 <= nbytes <= LARGEST_SIZE:
        raise ValueError(f"{name} must be between 0 and 2**63 - 1 bytes, not {value!r}")
    return nbytes


def _parse_text(text: str, name: str, card_bytes: int | None) -> int:
    match = re.fullmatch(_SIZE_TEXT, text, re.IGNORECASE | re.ASCII)
    if match is None:
        raise ValueError(f"{name} must be a size such as '8GiB', '1.5 GB' or '80%', not {text!r}")
    whole, _, decimals = match[1].partition(".")
    numerator, unit = int(whole + decimals), match[2].lower()
    denominator: int = 10 ** len(decimals)  # a float would round large sizes, and `fractions` is slow to import
    if unit == "%":
        if card_bytes is None:
            raise ValueError(f"{name} cannot be a percentage: give a size such as '8GiB', not {text!r}")
        if numerator > 100 * denominator:
            raise ValueError(f"{name} cannot be more than 100% of the card, not {text!r}")
        return numerator * card_bytes // (100 * denominator)
    if unit in ("", "b"):
        if numerator % denominator:
            raise ValueError(f"{name} must be a whole number of bytes or have a unit, not {text!r}")
        return numerator // denominator
    return int(numerator * (1024 if "i" in unit else 1000) ** (_PREFIXES.index(unit[0]) + 1) // denominator)


def format_size(nbytes: int) -> str:
    """A size to read, such as '1.50 GiB'."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{nbytes} B"
    return f"{nbytes / 1024**power:.2f} {_PREFIXES[power - 1].upper()}iB"


def bitlog2(n: SupportsIndex) -> int:
    """The position of the highest set bit of `n`; as in PyCUDA, 0 for 0."""
    value = operator.index(n)
    if value < 0:
        raise ValueError(f"bitlog2 needs a number that is not negative, but got {value}")
    return max(value.bit_length() - 1, 0)
