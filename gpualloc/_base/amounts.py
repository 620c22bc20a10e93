"""The arguments that are a flag, one of a few names, or a plain number."""

import numbers
import sys
from functools import partial


def parse_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def parse_choice(name: str, value: object, choices: tuple[str, ...]) -> int:
    """Its position among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise (ValueError if isinstance(value, str) else TypeError)(f"{name} must be one of {choices}, not {value!r}")
    return choices.index(value)


def _parse_amount(name: str, description: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {description}, or None, not {type(value).__name__}")
    if value < 0 or not value <= sys.float_info.max:  # NaN fails every comparison
        raise ValueError(f"{name} must be a finite number that is not negative, not {value!r}")
    return float(value)


parse_slack = partial(_parse_amount, "slack", "a number such as 0.25")
parse_release_after = partial(_parse_amount, "release_after", "a number of seconds")
