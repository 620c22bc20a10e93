"""Memory and time on the recorded traces, beside the peers."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.contenders import ASYNC, BASELINE, EXPANDABLE, OURS, TORCH
from benchmarks.results import MISSING, Figures, Measured, Row, Table, best_of, least_of, median, worst
from benchmarks.steps import SYNTHETIC, is_long, load
from benchmarks.targets import MEDIAN_MEMORY, WORST_MEMORY
from benchmarks.timing import NANOSECONDS
from benchmarks.workers import Workers

PEERS = [ASYNC, TORCH, EXPANDABLE, "RMM", "CuPy"]
CONTENDERS = [OURS, BASELINE, *PEERS]
ROOMY = f"{OURS}, slack=1"
ENTRANTS = {OURS: (OURS, {}), ROOMY: (OURS, {"slack": 1.0}), **{peer: (peer, {}) for peer in PEERS}}
WARM_PASSES = 3  # of a short trace; a long one is steady enough with one
FAILED = dict.fromkeys(["memory", "first", "warm", "first moves", "warm moves"], MISSING)


def read_all(_: Any, paths: list[Path]) -> None:
    for path in paths:
        load(path)


def passes(contender: Any, path: Path, warm_passes: int, settings: dict[str, Any]) -> dict[str, float]:
    steps = load(path)
    contender.reset()
    replay = contender.replay(steps, **settings)

    def one_pass() -> float:
        try:
            return float(replay.run() / steps.length * NANOSECONDS)
        finally:
            replay.free_survivors()

    try:
        first = one_pass()
        memory, moved = contender.peak_reserved() / steps.peak_live_bytes, contender.pages_moved()
        warm = median(one_pass() for _ in range(warm_passes))
        moves = {"first moves": moved, "warm moves": contender.pages_moved() - moved}
        return {"memory": memory, "first": first, "warm": warm, **moves}
    finally:
        contender.reset()


def prepare(workers: Workers, options: Namespace) -> None:
    workers.call_untimed(workers.present(CONTENDERS), read_all, list(options.traces.values()), seconds=120)


def measure(workers: Workers, options: Namespace) -> Measured:
    for trace, path in options.traces.items():
        warm_passes, rounds = 1 if is_long(trace) else WARM_PASSES, []
        for label, (name, settings) in [*ENTRANTS.items(), (BASELINE, (BASELINE, {}))] * options.repeats:
            if workers.present([name]):
                rounds.append((label, workers.call(name, passes, path, warm_passes, settings, missing=FAILED)))
        yield trace, least_of(rounds)


def of_each(row: Row, what: str) -> Row:
    return Row({label: row[f"{label}: {what}"] for label in ENTRANTS})


def memory_table(real: Figures) -> Table:
    note = (
        "Peak reserved / peak live on the first pass, with the card free. The traces record the programs in "
        "benchmarks/programs; the pool was tuned on other recordings of those, with other seeds. A replay launches no "
        "kernels. RMM's pool starts empty."
    )
    table = Table("trace_memory", "Traces: memory", "Trace", dict.fromkeys(ENTRANTS, ".3f"), note)
    for trace, row in real.items():
        table.add(trace, *of_each(row, "memory").values())
    table.summarize(real)
    ours = [table.rows[trace][OURS] for trace in real]
    table.target("Median", median(ours), "at most", MEDIAN_MEMORY)
    table.target("Worst", worst(ours), "at most", WORST_MEMORY)
    return table


def time_table(real: Figures) -> Table:
    note = (
        "ns an operation in the allocator, in the first pass and in later ones, on the streams that the program used. "
        "CuPy is called from Python, and the others from C or C++. The fastest peer is that trace's, warm."
    )
    headings = [f"First: {OURS}", f"First: {ASYNC}", f"Warm: {OURS}", f"Warm: {ASYNC}", "Warm: slack=1", "Fastest peer"]
    table = Table("trace_time", "Traces: time", "Trace", dict.fromkeys(headings, ",.0f"), note)
    for trace, row in real.items():
        first, warm = of_each(row, "first"), of_each(row, "warm")
        _, fastest = best_of(warm, PEERS)
        table.add(trace, first[OURS], first[ASYNC], warm[OURS], warm[ASYNC], warm[ROOMY], fastest)
    table.summarize(real)
    return table


def detail_table(figures: Figures) -> Table:
    note = f"ns an operation in the first pass and warm, then the pages that gpualloc moved. {SYNTHETIC} is synthetic."
    columns = dict.fromkeys([*ENTRANTS, "Pages moved"], ",.0f")
    table = Table("trace_details", "Traces: time of every allocator", "Trace", columns, note)
    for trace, row in figures.items():
        for which in ("first", "warm"):
            table.add(f"{trace}, {which}", *of_each(row, which).values(), row[f"{OURS}: {which} moves"])
    return table


def tables(figures: Figures) -> Iterator[Table]:
    real = Figures({trace: row for trace, row in figures.items() if trace != SYNTHETIC})
    yield from (memory_table(real), time_table(real), detail_table(figures))
