"""Who holds the memory that lies outside a pool."""

from collections.abc import Sequence
from typing import NamedTuple

from gpualloc._base.sizes import format_size

_LISTED = 5


class Neighbour(NamedTuple):
    pid: int
    name: str  # empty if it cannot be seen from here
    nbytes: int
    is_this_process: bool


def describe_neighbours(processes: Sequence[Neighbour], reserved_bytes: int) -> str:
    """A sentence on `processes`, which come largest first. This process is among them, with the pool's bytes."""
    others = [process for process in processes if not process.is_this_process]
    parts = [
        f"{format_size(other.nbytes)} by process {other.pid}" + (f" ({other.name})" if other.name else "")
        for other in others[:_LISTED]
    ]
    if rest := others[_LISTED:]:
        parts.append(f"{format_size(sum(other.nbytes for other in rest))} by {len(rest):,} more")
    if len(others) == len(processes):
        return f"The card is held: {', '.join(parts)}. One of them is this process, as numbered outside its container."
    own = sum(process.nbytes for process in processes if process.is_this_process)
    parts.append(f"{format_size(max(own - reserved_bytes, 0))} by this process's context and other allocators")
    return f"That is {', '.join(parts)}."
