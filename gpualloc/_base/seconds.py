"""The `release_after` setting: how long memory lies idle before it goes back to the driver."""

import numbers
import sys


def parse_release_after(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"release_after must be a number of seconds, or None, not {type(value).__name__}")
    if value < 0 or not value <= sys.float_info.max:  # NaN fails every comparison
        raise ValueError(f"release_after must be a finite number of seconds that is not negative, not {value!r}")
    return float(value)
