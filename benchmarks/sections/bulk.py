"""Allocating 60 GiB at once, and giving it back."""

import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.contenders import ASYNC, EXPANDABLE, OURS, TORCH
from benchmarks.results import MISSING, Figures, Measured, Table
from benchmarks.steps import Steps
from benchmarks.workers import Workers

CONTENDERS = [OURS, ASYNC, TORCH, EXPANDABLE]
NBYTES = 60 << 30
ROUNDS = 2
STEPS = "Allocate", "Trim"


def allocate_and_trim(contender: Any) -> tuple[float, float]:
    contender.reset()
    zero = np.zeros(1, np.uint32)
    replay = contender.replay(Steps(zero.astype(np.uint8), zero, np.array([NBYTES], np.uint64), zero))
    allocating = replay.run()
    replay.free_survivors()
    began = time.perf_counter()
    contender.reset()
    return 1000 * allocating, 1000 * (time.perf_counter() - began)


def measure(workers: Workers, options: Namespace) -> Measured:
    for name in workers.present(CONTENDERS):
        rounds = [workers.call(name, allocate_and_trim, missing=(MISSING, MISSING)) for _ in range(ROUNDS)]
        yield name, dict(zip(STEPS, np.min(rounds, axis=0).tolist(), strict=True))


def tables(figures: Figures) -> Iterator[Table]:
    note = f"ms for one block of {NBYTES >> 30} GiB from an empty pool; the best of {ROUNDS}."
    table = Table("bulk", "Growing and shrinking at once", "Allocator", dict.fromkeys(STEPS, ".1f"), note)
    for name, row in figures.items():
        table.add(name, *(row[heading] for heading in STEPS))
    yield table
