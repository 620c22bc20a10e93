"""The settings that are a plain number, or None for their default."""

import numbers
import sys
from functools import partial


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
