"""Time an operation as the number of live blocks grows, beside the cost of a cache miss over as much memory."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import native
from benchmarks.contenders import OURS
from benchmarks.results import MISSING, Figures, Measured, Table
from benchmarks.steps import Steps
from benchmarks.timing import NANOSECONDS
from benchmarks.workers import Workers

CONTENDERS = [OURS]
BATCH = 500  # freed together, which is more than the bins hold, so the heap is reached as well
BATCHES = 100
NODE_WORDS = 16  # 128 bytes: about a block's record in the pool and the caller's handle
HOPS = 200_000


def replacements(live: int, rounds: int) -> Steps:
    """Fills `live` slots with 256 B to 8 KiB, then replaces batches of randomly chosen blocks."""
    random = np.random.default_rng(0)
    victims = np.array([random.choice(live, BATCH, replace=False) for _ in range(BATCHES * rounds)])
    slots = np.concatenate([np.arange(live), np.tile(victims, 2).ravel()]).astype(np.uint32)
    frees = np.concatenate([np.zeros(live), np.tile(np.repeat([1, 0], BATCH), len(victims))]).astype(np.uint8)
    sizes = random.integers(1, 33, len(slots), np.uint64) * np.uint64(256)
    return Steps(frees, slots, sizes, np.zeros(len(slots), np.uint32))


def operation_time(ours: Any, live: int, rounds: int) -> float:
    steps, length = replacements(live, rounds + 1), 2 * BATCH * BATCHES
    with ours.c_allocator(1) as (allocator, handles):
        replay = native.loops().Replay(allocator, steps, handles)
        replay.run(0, live + length)
        seconds = min(replay.run(start, start + length) for start in range(live + length, steps.length, length))
        replay.free_survivors()
    return float(seconds / length * NANOSECONDS)


def load_time(_: Any, live: int) -> float:
    order = np.random.default_rng(0).permutation(live)
    nodes = np.zeros((live, NODE_WORDS), np.uint64)
    nodes[order, 0] = np.roll(order, -1)
    native.loops().chase(nodes, live)  # fills the caches, as far as it fits them
    seconds, _ = native.loops().chase(nodes, HOPS)
    return float(seconds / HOPS * NANOSECONDS)


def measure(workers: Workers, options: Namespace) -> Measured:
    for live in (1_000, 10_000) if options.quick else (1_000, 10_000, 100_000, 1_000_000):
        operation = workers.call(OURS, operation_time, live, options.rounds, missing=MISSING)
        yield f"{live:,}", {"operation": operation, "load": workers.call(OURS, load_time, live, missing=MISSING)}


def tables(figures: Figures) -> Iterator[Table]:
    note = (
        f"Through the C API: {BATCH} random blocks of 256 B to 8 KiB are freed, then as many allocated. The baseline "
        f"follows a random chain through {8 * NODE_WORDS} bytes of host memory for each live block."
    )
    columns = {"ns an operation": ".1f", "ns a dependent load": ".1f"}
    table = Table("scaling", "From few live blocks to many", "Live blocks", columns, note)
    for live, row in figures.items():
        table.add(live, row["operation"], row["load"])
    yield table
