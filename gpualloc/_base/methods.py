"""Methods of Pool, Stack and Buffer whose code lies in a higher layer.

A compiled class cannot be given methods later, and importing upwards would make a cycle. So each such method calls
through a name here, which `_pools/wiring.py` binds once those layers have loaded.
"""

from collections.abc import Callable
from typing import Any

as_array: Callable[..., Any]
copy_from: Callable[..., Any]
copy_to: Callable[..., Any]
export: Callable[..., Any]
record: Callable[..., Any]
settle_loans: Callable[..., Any]
snapshot: Callable[..., Any]
pool_or_default: Callable[..., Any]
