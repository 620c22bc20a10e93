"""The limits under which each trace completes, once and a thousand times. Always simulated."""

import multiprocessing
import os
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import gpualloc
from benchmarks import native
from benchmarks.contenders import Gpualloc, Setup
from benchmarks.results import Figures, Measured, Table
from benchmarks.steps import SYNTHETIC, Steps, is_long, load
from benchmarks.workers import Workers

CONTENDERS: list[str] = []
LADDER = [*(percent / 100 for percent in range(100, 121)), 1.25, 1.3, 1.5, 2, 4]  # times peak live
SHORT_LADDER = [1.02, 1.04, 1.06, 1.08, 1.1, 1.15, 1.2, 1.3, 1.5, 2, 4]  # for what takes long
PASSES, BUSY_PASSES = 1000, 10
NONE_FITS = 99  # stands for the limit where the top of the ladder fails, so that the target is missed


def completes(simulated: Gpualloc, steps: Steps, ratio: float, passes: int) -> bool:
    replay = simulated.replay(steps, limit=int(ratio * steps.peak_live_bytes))
    try:
        for _ in range(passes):
            replay.run()
            replay.free_survivors()
    except gpualloc.OutOfMemoryError:
        replay.free_survivors()
        return False
    finally:
        simulated.reset()
    return True


def busy_ratio(simulated: Gpualloc, steps: Steps, passes: int) -> float:
    with simulated.c_allocator(steps.stream_count) as (allocator, handles):
        replay = native.loops().Replay(allocator, steps, handles)
        for _ in range(passes):
            simulated.run_busy(replay, steps.length, handles)
            replay.free_survivors()
            simulated.device.synchronize()
        return float(allocator.pool.stats().peak_reserved_bytes / steps.peak_live_bytes)


def climb(trace: str, path: Path, quick: bool) -> dict[str, float]:
    simulated, steps = Gpualloc(Setup(simulated=True)), load(path)
    fits = {ratio: completes(simulated, steps, ratio, 1) for ratio in (SHORT_LADDER if quick else LADDER)}
    smallest = min((ratio for ratio in fits if fits[ratio]), default=NONE_FITS)
    row = {"smallest": smallest, "misfits": sum(ratio > smallest and not fits[ratio] for ratio in fits)}
    row["busy"] = busy_ratio(simulated, steps, 1 if quick or is_long(trace) else BUSY_PASSES)
    if not is_long(trace):
        row["passes"] = passes = 3 if quick else PASSES
        row["lasting"] = next((each for each in SHORT_LADDER if completes(simulated, steps, each, passes)), NONE_FITS)
    return row


def measure(workers: Workers, options: Namespace) -> Measured:
    native.loops()
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as processes:
        rows = processes.map(partial(climb, quick=options.quick), options.traces, options.traces.values())
        yield from zip(options.traces, rows, strict=True)


def tables(figures: Figures) -> Iterator[Table]:
    passes = max((row["passes"] for row in figures.values() if "passes" in row), default=PASSES)
    note = (
        f"The smallest limit / peak live that completes: one pass, on a ladder of {len(LADDER)} limits up to "
        f"{LADDER[-1]}, in steps of 0.01 at first; and {passes:,.0f} passes on one pool, in steps of 0.02. Busy is "
        f"reserved / live without a limit, while no work finishes ({BUSY_PASSES} passes of a short trace). "
        f"{SYNTHETIC} is synthetic."
    )
    columns = {"One pass": ".2f", "Larger limits that fail": ".0f", f"{passes:,.0f} passes": ".2f", "Busy": ".3f"}
    table = Table("limits", "Traces: under a limit", "Trace", columns, note, simulated=True)
    for trace, row in figures.items():
        table.add(trace, row["smallest"], row["misfits"], row["lasting"], row["busy"])
        table.target(f"{trace}: smallest limit", row["smallest"], "at most", 1.06)
        table.target(f"{trace}: larger limits that fail", row["misfits"], "at most", 0)
    yield table
