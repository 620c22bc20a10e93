"""One round of timing, inside a worker. `Workers.least` interleaves the rounds and keeps the best."""

import time
import timeit
from typing import Any

from benchmarks.contenders import Contender, Statement

PAIR_BYTES = 4096
ROUND_SECONDS = 0.02
NANOSECONDS = 1e9


def time_statement(statement: Statement) -> float:
    """Nanoseconds for one run of it, warm."""
    code, names = statement
    as_locals = "; ".join(f"{name} = names[{name!r}]" for name in names)
    timer = timeit.Timer(code, as_locals, globals={"names": names})
    timer.timeit(1)
    count = 1
    while (seconds := timer.timeit(count)) < ROUND_SECONDS / 2:
        count = int(count * min(100, ROUND_SECONDS / seconds))
    return seconds / count * NANOSECONDS


def time_method(contender: Contender, method: str, nbytes: int = PAIR_BYTES) -> float:
    return time_statement(getattr(contender, method)(nbytes))


def python_pair(contender: Contender, is_held: bool = False) -> float:
    return time_statement(contender.pair(PAIR_BYTES, contender.held_stream if is_held else None))


def c_pair(contender: Contender, is_held: bool = False) -> float:
    with contender.c_allocator(1 + is_held) as (allocator, handles):
        return time_c_pairs(allocator, handles[-1])


def time_c_pairs(allocator: Any, stream: int = 0) -> float:
    allocator.pairs(PAIR_BYTES, stream, 0, 0)
    count, seconds = allocator.pairs(PAIR_BYTES, stream, 0, time.monotonic() + ROUND_SECONDS)
    return float(seconds / count * NANOSECONDS)
