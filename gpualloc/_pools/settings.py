"""The settings that `install`, the Dask plugin and `gpualloc run` pass on to the default pools."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gpualloc._base.amounts import parse_choice, parse_flag, parse_release_after, parse_slack
from gpualloc._base.sizes import Size, parse_size
from gpualloc._base.types import BACKINGS


def _size(name: str, value: Size) -> int | str:
    """Text stays text, since a percentage depends on the card."""
    parse_size(value, name, card_bytes=0)
    return value if isinstance(value, str) else operator.index(value)


# A new setting is a line here and an attribute of Pool. Each function gives a value that JSON can carry.
CHECKS: dict[str, Callable[[Any], object]] = {
    "limit": partial(_size, "limit"),
    "headroom": partial(_size, "headroom"),
    "slack": parse_slack,
    "spill": partial(_size, "spill"),
    "release_after": parse_release_after,
    "backing": lambda value: BACKINGS[parse_choice("backing", value, BACKINGS)],
    "debug": lambda value: parse_flag("debug", value) or None,  # it cannot be switched off again
}


def check_settings(**settings: object) -> dict[str, Any]:
    """Those that were given: None stands for one that was left out."""
    checked = {name: CHECKS[name](value) for name, value in settings.items() if value is not None}
    if checked.get("spill") and checked.get("backing", "paged") != "paged":
        raise ValueError(f"spill needs the paged backing, not {checked['backing']!r}")
    return {name: value for name, value in checked.items() if value is not None}


def settings_among(arguments: Mapping[str, object]) -> dict[str, Any]:
    """`check_settings`, for a caller that has an argument for every setting, among others."""
    return check_settings(**{name: arguments[name] for name in CHECKS})
