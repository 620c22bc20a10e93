"""Whether a thousand passes of a trace leak addresses, events or host memory. Always simulated."""

import mmap
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import native
from benchmarks.contenders import SIMULATED
from benchmarks.results import Figures, Measured, Table
from benchmarks.steps import TRACES, load
from benchmarks.workers import Workers

CONTENDERS = [SIMULATED]
TRACE, LENGTH = "serve_streams", 4000  # five streams, so there are events to leak
LIMIT = 1.3  # times peak live, so that pages keep moving
BUSY_EVERY = 10
REGION_BITS = 23
HALVES = ("First half", "Second half")
COUNTED = {"Address regions used": 1.1, "Mappings": 1.1, "Events": 1.1, "Host memory, KiB": 1.02}  # heading: growth


def resident_kibibytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE // 1024


def many_passes(simulated: Any, passes: int) -> list[list[int]]:
    """After each pass: the pages moved, then what COUNTED names."""
    steps = load(TRACES / f"{TRACE}.csv.xz").first(LENGTH)
    addresses, regions = np.zeros(LENGTH, np.uint64), set()
    history = np.ones((passes, 1 + len(COUNTED)), np.int64)
    with simulated.c_allocator(steps.stream_count, int(LIMIT * steps.peak_live_bytes)) as (allocator, handles):
        replay = native.loops().Replay(allocator, steps, handles)
        for number in range(passes):
            if number % BUSY_EVERY == 1:
                simulated.run_busy(replay, LENGTH, handles)
            else:
                replay.run(addresses=addresses)
                regions.update(np.unique(addresses[addresses != 0] >> REGION_BITS).tolist())
            replay.free_survivors()
            simulated.device.synchronize()
            live, moved = simulated.device._counts(), allocator.pool.stats().pages_moved
            history[number] = moved, len(regions), live["mappings"], live["events"], resident_kibibytes()
    return [half.max(axis=0).tolist() for half in np.split(history, 2)]


def measure(workers: Workers, options: Namespace) -> Measured:
    passes = 20 if options.quick else 1000
    if halves := workers.call_untimed([SIMULATED], many_passes, passes, seconds=120)[SIMULATED]:
        for case, half, last in zip(HALVES, halves, (passes // 2, passes), strict=True):
            yield case, dict(zip(["Last pass", "Pages moved", *COUNTED], [last, *half], strict=True))


def tables(figures: Figures) -> Iterator[Table]:
    note = (
        f"The first {LENGTH:,} operations of {TRACE} under a limit of {LIMIT} times their peak, one pass in "
        f"{BUSY_EVERY} with busy streams: the most seen after any pass. A region is {1 << REGION_BITS - 20} MiB of "
        "addresses in which a block has ever begun. A steady leak of regions, mappings or events would double them."
    )
    columns = dict.fromkeys(["Last pass", "Pages moved", *COUNTED], ",.0f")
    table = Table("leaks", "Leaks over many passes", "Passes", columns, note, simulated=True)
    for case in HALVES:
        table.add(case, *(figures[case][heading] for heading in columns))
    for heading, growth in COUNTED.items():
        early, late = table.column(heading).values()
        table.target(f"{heading}, in the second half", late, "at most", growth * early)
    yield table
