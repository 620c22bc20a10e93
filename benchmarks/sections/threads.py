"""Pairs a second from several threads that share one allocator."""

import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.contenders import ASYNC, OURS
from benchmarks.results import Figures, Measured, Table
from benchmarks.timing import PAIR_BYTES
from benchmarks.workers import Workers

CONTENDERS = [OURS, ASYNC]
THREAD_COUNTS = (1, 2, 4, 8)
WAKE_SECONDS = 0.005
WINDOW_SECONDS = 0.04


def seconds_a_pair(contender: Any, thread_count: int) -> float:
    """The window over the pairs that all threads made in it: a thread that starts late lowers the result."""
    starts: list[float] = []
    barrier = threading.Barrier(thread_count, lambda: starts.append(time.monotonic() + WAKE_SECONDS), timeout=10)

    def work(stream: int) -> Any:
        contender.enter_thread()
        allocator.pairs(PAIR_BYTES, stream, 0, 0)
        barrier.wait()
        return allocator.pairs(PAIR_BYTES, stream, starts[0], starts[0] + WINDOW_SECONDS)

    with contender.c_allocator(thread_count + 1) as (allocator, handles), ThreadPoolExecutor(thread_count) as threads:
        counts, seconds = zip(*threads.map(work, handles[1:]), strict=True)
    return float(max(WINDOW_SECONDS, *seconds) / sum(counts))


def measure(workers: Workers, options: Namespace) -> Measured:
    probes = {f"{name}, {count}": (name, seconds_a_pair, count) for count in THREAD_COUNTS for name in CONTENDERS}
    yield "seconds a pair", workers.least(probes, options.rounds)


def tables(figures: Figures) -> Iterator[Table]:
    note = "Millions of pairs a second from C, all threads together, each on a held stream of its own."
    table = Table("threads", "Several threads", "Threads", dict.fromkeys(map(str, THREAD_COUNTS), ".2f"), note)
    for name in CONTENDERS:
        table.add(name, *(1e-6 / figures["seconds a pair"][f"{name}, {count}"] for count in THREAD_COUNTS))
    yield table
