"""Ragged batches through `pin_memory()` and a `non_blocking` copy: how much is pinned, and the time."""

import collections
import random
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import BASELINE, OURS, TORCH, TORCH_WORKERS
from benchmarks.results import MISSING, Figures, Measured, Table, least_of
from benchmarks.sections.workloads import RUN_SECONDS, release
from benchmarks.targets import TIME
from benchmarks.workers import Workers

SHOWN = OURS, TORCH
WORKERS = {label: TORCH_WORKERS[label] for label in (*SHOWN, BASELINE)}
CONTENDERS = list(WORKERS.values())
MIB = 1 << 20
PREFETCHED = 8  # as by a DataLoader with four workers
CASES = {
    f"{most // 8} to {most} MiB{', with a step' * has_step}": (most * MIB, count, has_step)
    for most, count, has_step in [(8, 3000, False), (64, 600, False), (512, 100, False), (64, 400, True)]
}
FAILED = dict.fromkeys(["first", "later", "memory"], MISSING)


def pin_batches(_: Any, seed: int, most_bytes: int, count: int, has_step: bool) -> dict[str, float]:
    import torch

    source, sizes = torch.ones(most_bytes, dtype=torch.uint8), random.Random(seed)
    target, seconds, peak_live = source.cuda(), [], 0
    matrix = torch.ones(8192, 8192, dtype=torch.bfloat16, device="cuda")
    torch.mm(matrix, matrix)
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    for _ in range(2):
        began, batches = time.perf_counter(), collections.deque[Any]()
        for _ in range(count):
            batches.append(source[: sizes.randint(most_bytes // 8, most_bytes)].pin_memory())
            peak_live = max(peak_live, sum(batch.nbytes for batch in batches))
            if has_step:
                torch.cuda.synchronize()  # as reading the last step's loss does
            if len(batches) == PREFETCHED:
                target[: len(batches[0])].copy_(batches.popleft(), non_blocking=True)
            if has_step:
                torch.mm(torch.mm(torch.mm(matrix, matrix), matrix), matrix)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.peak"]
    return {"first": seconds[0], "later": seconds[1], "memory": pinned / peak_live}


def measure(workers: Workers, options: Namespace) -> Measured:
    present = {label: name for label, name in WORKERS.items() if workers.present([name])}
    for case, arguments in CASES.items():
        rounds = [
            (label, workers.call(name, pin_batches, options.seed, *arguments, seconds=RUN_SECONDS, missing=FAILED))
            for label, name in [*present.items()] * options.repeats
        ]
        yield case, least_of(rounds)
    workers.call_untimed(list(present.values()), release)


def tables(figures: Figures) -> Iterator[Table]:
    note = (
        f"A loop that pins batches of random sizes, keeps {PREFETCHED} of them, and copies the oldest to the "
        "card. A step is three products of 8192-square matrices, during which the next batch is pinned. "
        "Memory is peak pinned / peak live. The first run starts with nothing pinned."
    )
    headings = {"memory": "Memory", "first": "First run, s", "later": "Later run, s"}
    columns = {f"{heading}: {label}": ".2f" for heading in headings.values() for label in SHOWN}
    table = Table("batches", "Pinned batches", "Batch", columns, note)
    for case, row in figures.items():
        table.add(case, *(row[f"{label}: {what}"] for what in headings for label in SHOWN))
        for run in ("first", "later"):
            ratio = row[f"{OURS}: {run}"] / row[f"{TORCH}: {run}"]
            table.target(f"{case}, {run} run: time over {TORCH}'s", ratio, "at most", TIME)
    yield table
