"""Real programs under `gpualloc run`, beside their libraries' own allocators: time, memory and results."""

import gc
import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks import programs
from benchmarks.contenders import BASELINE, EXPANDABLE, OURS, TORCH, TORCH_ON_BASELINE, TORCH_ON_OURS
from benchmarks.results import MISSING, Figures, Measured, Row, Table, least_of, mean
from benchmarks.steps import is_long
from benchmarks.targets import SERVER_MEMORY, TIME
from benchmarks.workers import Workers

DEFAULT, TIGHT = PEERS = "default", "tight"
TORCH_WORKERS = {OURS: TORCH_ON_OURS, DEFAULT: TORCH, BASELINE: TORCH_ON_BASELINE, TIGHT: EXPANDABLE}
CUPY_WORKERS = {OURS: "CuPy on gpualloc", DEFAULT: "CuPy", BASELINE: "CuPy on the baseline", TIGHT: "CuPy async"}
CONTENDERS = [*TORCH_WORKERS.values(), *CUPY_WORKERS.values()]
RUN_SECONDS, WARM_UP_SECONDS = 45, 120
BRIEF_SECONDS = 4.5  # a shared host can be slow for as long as such a run lasts, so it gets a second round
NOISE_MARGIN = 10
WARM_UP_SEED = 100  # its first steps are small enough for all the allocators to take them at once
WARM_UP_FIGURES = 4


class Outcome(NamedTuple):
    seconds: list[float]  # of each run
    checksum: list[float]  # of all runs
    peak_reserved: float = MISSING
    peak_live: float = MISSING


FAILED = Outcome([MISSING], [])


def release(contender: Any) -> None:
    """A call of its own, since the traceback of a program that failed holds its arrays until its call has ended."""
    gc.collect()
    contender.reset()


def fill_compilers_cache(_: Any, name: str, seed: int) -> None:
    """Or the allocator that is timed first would fill it for all."""
    programs.run(name, WARM_UP_SEED, WARM_UP_FIGURES)
    programs.run(name, seed, WARM_UP_FIGURES if is_long(name) else programs.MOST_FIGURES)


def start_errands(workers: Workers, options: Namespace) -> None:
    for name in options.workloads:
        if programs.uses_cupy(name) or hasattr(programs.compiled, name):
            for worker in workers.present(workers_of(name).values())[:1]:
                workers.start_errand(worker, fill_compilers_cache, name, options.seed)


def workers_of(name: str) -> dict[str, str]:
    """A long program does without the tight allocator, which would add a minute: the long traces give its memory."""
    by_allocator = CUPY_WORKERS if programs.uses_cupy(name) else TORCH_WORKERS
    return {who: worker for who, worker in by_allocator.items() if who != TIGHT or not is_long(name)}


def warm_up(_: Any, name: str) -> None:
    """Loads the program's kernels with its first few steps."""
    gc.unfreeze()
    programs.compiled.forget()
    programs.run(name, WARM_UP_SEED, WARM_UP_FIGURES)
    gc.collect()
    gc.freeze()  # or each collection between two runs would walk all that the libraries have imported


def run_program(contender: Any, name: str, first_seed: int, long_steps: int) -> Outcome:
    count, steps = (1, long_steps) if is_long(name) else (2, programs.MOST_FIGURES)
    runs = []
    for seed in range(first_seed, first_seed + count):
        gc.collect()  # or a run would start with the last one's model still live
        runs.append(programs.run(name, seed, steps, contender.check))
    checksum = [figure for run in runs for figure in run.checksum]
    return Outcome([run.seconds for run in runs], checksum, contender.peak_reserved(), contender.peak_live())


def deviation(found: list[float], wanted: list[float]) -> float:
    """The largest relative difference in any figure; infinite if a figure is not a number, or is missing."""
    if not found or not wanted:  # a run that failed, or was not asked for
        return MISSING
    if len(found) != len(wanted) or not np.isfinite([found, wanted]).all():
        return math.inf
    return float(np.max(np.abs(np.subtract(found, wanted)) / np.maximum(np.abs(wanted), 1e-30)))


def row_of(outcomes: dict[str, Outcome], is_timed: bool) -> Row:
    row, wanted = Row(), outcomes.get(DEFAULT, FAILED).checksum
    for allocator, outcome in outcomes.items():
        row[f"{allocator}: reserved"] = outcome.peak_reserved
        row[f"{allocator}: difference"] = deviation(outcome.checksum, wanted)
        if is_timed:
            row[f"{allocator}: first"], row[f"{allocator}: later"] = outcome.seconds[0], mean(outcome.seconds[1:])
        if allocator == OURS:
            row["live"], row["figures"] = outcome.peak_live, len(outcome.checksum)
    return row


def allowed_difference(name: str, row: Row) -> float:
    bounds = NOISE_MARGIN * row[f"{TIGHT}: difference"], programs.PROGRAMS[name].tolerance
    return max(filter(math.isfinite, bounds), default=MISSING)


def one_round(workers: Workers, name: str, by_allocator: dict[str, str], options: Namespace) -> Row:
    present = workers.present(by_allocator.values())
    workers.settle()
    workers.call_untimed(present, warm_up, name, seconds=WARM_UP_SECONDS)
    workers.call_untimed(present, release)
    found, seconds = {}, RUN_SECONDS * (len(present) if options.side_by_side else 1)
    for together in [present] if options.side_by_side else [[worker] for worker in present]:
        workers.settle()
        found |= workers.call_untimed(together, run_program, name, options.seed, options.long_steps, seconds=seconds)
        workers.call_untimed(together, release)
    outcomes = {allocator: found[worker] or FAILED for allocator, worker in by_allocator.items() if worker in found}
    row = row_of(outcomes, is_timed=not options.side_by_side)
    if (difference := row[f"{OURS}: difference"]) > allowed_difference(name, row):
        workers.report(name, *[f"the results on gpualloc differ from the default's by {difference:.1e}"] * 2)
    return row


def is_brief(row: Row) -> bool:
    return row[f"{DEFAULT}: first"] < BRIEF_SECONDS


def measure(workers: Workers, options: Namespace) -> Measured:
    """The order changes from round to round, since whoever follows the warm-up meets a busier host."""
    for name in options.workloads:
        by_allocator, rows = workers_of(name), list[Row]()
        while len(rows) < options.repeats or (len(rows) == 1 and is_brief(rows[0]) and not options.quick):
            rows.append(one_round(workers, name, by_allocator, options))
            by_allocator = dict(reversed(by_allocator.items()))
        timed = [who for who in by_allocator if f"{who}: first" in rows[0]]
        times = [(who, {run: row[f"{who}: {run}"] for run in ("first", "later")}) for row in rows for who in timed]
        yield name, Row(rows[0] | least_of(times))


def memory(row: Row, allocator: str) -> float:
    return row[f"{allocator}: reserved"] / row["live"]


def add_targets(table: Table, name: str, row: Row, *runs: str) -> None:
    for run in runs:
        ratio = row[f"{OURS}: {run}"] / row[f"{DEFAULT}: {run}"]
        table.target(f"{name}, {run} run: time over the default allocator's", ratio, "at most", TIME)
    if name.startswith("serve"):
        table.target(f"{name}: reserved / live", memory(row, OURS), "at most", SERVER_MEMORY)


def short_table(figures: Figures) -> Table:
    note = (
        "Library models with random weights, unchanged under `gpualloc run`; tight is expandable segments for PyTorch "
        "and `malloc_async` for CuPy. Every run draws new sizes, the same for each allocator, and the first starts "
        "with the allocator empty. Time is over the default allocator's. Memory is peak reserved / peak live. "
        "cuDNN's attention is off for all, since it plans anew for every shape."
    )
    times = [(which, allocator) for which in ("first", "later") for allocator in (OURS, TIGHT)]
    headings = [f"{which.title()} run: {allocator}" for which, allocator in times]
    columns = dict.fromkeys([*headings, *(f"Memory: {allocator}" for allocator in (OURS, *PEERS))], ".2f")
    table = Table("workloads", "Programs of a second or two", "Program", columns, note)
    for name, row in figures.items():
        ratios = {(which, who): row[f"{who}: {which}"] / row[f"{DEFAULT}: {which}"] for which, who in times}
        table.add(name, *ratios.values(), *(memory(row, allocator) for allocator in (OURS, *PEERS)))
        add_targets(table, name, row, "first", "later")
    table.summarize(figures)
    return table


def long_table(figures: Figures) -> Table:
    note = "One run, in which no size repeats. survivors_long keeps thousands of small results on two streams."
    columns = {f"{what}: {allocator}": ".2f" for what in ("Seconds", "Memory") for allocator in (OURS, DEFAULT)}
    table = Table("long_workloads", "Long programs", "Program", columns, note)
    for name, row in figures.items():
        ours, theirs = row[f"{OURS}: first"], row[f"{DEFAULT}: first"]
        table.add(name, ours, theirs, memory(row, OURS), memory(row, DEFAULT))
        add_targets(table, name, row, "first")
    return table


def checksum_table(figures: Figures) -> Table:
    note = (
        "Losses, gradient norms or outputs, against the default allocator's: the largest relative difference. Some "
        f"kernels add in no fixed order, so gpualloc may differ by {NOISE_MARGIN} times what the tight allocator does, "
        "or by the program's own tolerance. A figure for gpualloc also means that `check()` passed, every "
        f"{programs.CHECK_EVERY} figures and at the end."
    )
    columns = {"Figures": ",.0f", "Peak live MiB": ",.0f", TIGHT: ".1e", OURS: ".1e"}
    table = Table("results", "Programs: results", "Program", columns, note)
    for name, row in figures.items():
        table.add(name, row["figures"], row["live"] / 2**20, row[f"{TIGHT}: difference"], row[f"{OURS}: difference"])
        table.target(f"{name}: difference", row[f"{OURS}: difference"], "at most", allowed_difference(name, row))
    return table


def tables(figures: Figures) -> Iterator[Table]:
    yield short_table(Figures({name: row for name, row in figures.items() if not is_long(name)}))
    yield long_table(Figures({name: row for name, row in figures.items() if is_long(name)}))
    yield checksum_table(figures)
