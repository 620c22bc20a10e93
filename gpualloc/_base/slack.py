"""The `slack` setting: how far past its peak demand a pool may grow before it moves pages, as a fraction."""

import numbers
import sys


def parse_slack(value: object) -> float | None:
    """None stands for the adaptive default."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"slack must be a number such as 0.25, or None, not {type(value).__name__}")
    if value < 0 or not value <= sys.float_info.max:  # NaN fails every comparison
        raise ValueError(f"slack must be a finite number that is not negative, not {value!r}")
    return float(value)
