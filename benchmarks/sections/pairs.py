"""One allocation and its free: from Python, from C, and of pinned memory."""

import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpualloc
from benchmarks import driver, native
from benchmarks.contenders import ASYNC, EXPANDABLE, OURS, SIMULATED, TORCH
from benchmarks.results import MISSING, Figures, Measured, Table, best_of
from benchmarks.timing import NANOSECONDS, PAIR_BYTES, c_pair, python_pair, time_c_pairs, time_method, time_statement
from benchmarks.workers import Workers

C_PEERS = [TORCH, EXPANDABLE, ASYNC, "RMM"]
STREAM_PEERS = ["CuPy", *C_PEERS, "cuda.core"]
PEERS = [*STREAM_PEERS, "PyCUDA"]
PINNED_PEERS = ["CuPy", TORCH]
CONTENDERS = [OURS, SIMULATED, *PEERS]

LEGACY, HELD, C_LEGACY, C_HELD, PINNED = CASES = ("Python, legacy", "Python, held", "C, legacy", "C, held", "Pinned")
FOREIGN = {f"{OURS}, {library}'s stream": library for library in ("CuPy", TORCH)}
STACK, RECORDING, UNCACHED = f"{OURS}, Stack", f"{OURS}, recording", "cuMemHostAlloc"
PINNED_BYTES = 64 << 20
RELEASED = {LEGACY: 57, C_LEGACY: 16.1}  # ns that version 0.1.0 took on an H200's host


def pair_on_library_stream(library: Any) -> float:
    names = {"pool": gpualloc.Pool(0), "stream": library.held_stream}
    return time_statement((f"pool.allocate({PAIR_BYTES}, stream)", names))


def stack_pair(ours: Any) -> float:
    return time_c_pairs(native.loops().StackAllocator(gpualloc.Stack(1 << 20, gpualloc.Pool(ours.device))))


def recorded_pair(ours: Any) -> float:
    with (
        tempfile.TemporaryDirectory() as folder,
        ours.c_allocator(1) as (allocator, _),
        allocator.pool.record(Path(folder, "pairs.csv")),
    ):
        return time_c_pairs(allocator)


def uncached_pinned_pair(_: Any) -> float:
    began = time.perf_counter()
    driver.call("cuMemFreeHost", driver.call("cuMemHostAlloc", PINNED_BYTES, 0))
    return (time.perf_counter() - began) * NANOSECONDS


def driver_calls_a_pair(simulated: Any) -> float:
    with simulated.c_allocator(1) as (allocator, _):
        allocator.pairs(PAIR_BYTES, 0, 0, 0)
        before = simulated.device._counts()["calls"]
        count, _ = allocator.pairs(PAIR_BYTES, 0, 0, 0)
        return float((simulated.device._counts()["calls"] - before) / count)


def measure(workers: Workers, options: Namespace) -> Measured:
    cases: dict[str, dict[str, Any]] = {
        LEGACY: {name: (name, python_pair) for name in (OURS, *PEERS)},
        HELD: {name: (name, python_pair, True) for name in (OURS, *STREAM_PEERS)},
        C_LEGACY: {name: (name, c_pair) for name in (OURS, *C_PEERS)},
        C_HELD: {name: (name, c_pair, True) for name in (OURS, *C_PEERS)},
        PINNED: {name: (name, time_method, "pinned_pair", PINNED_BYTES) for name in (OURS, *PINNED_PEERS)},
    }
    cases[HELD] |= {label: (library, pair_on_library_stream) for label, library in FOREIGN.items()}
    cases[C_LEGACY] |= {STACK: (OURS, stack_pair), RECORDING: (OURS, recorded_pair)}
    cases[PINNED][UNCACHED] = ASYNC, uncached_pinned_pair
    for case, probes in cases.items():
        yield case, workers.least(probes, options.rounds)
    yield "Driver calls", {OURS: workers.call(SIMULATED, driver_calls_a_pair, missing=MISSING)}


def add_targets(table: Table, figures: Figures) -> None:
    def times_as_fast(case: str, peers: list[str], bound: float, ours: str = OURS) -> None:
        rival, nanoseconds = best_of(figures[case], peers)
        what = f"{case}: {ours}, times as fast as the best peer ({rival})"
        table.target(what, nanoseconds / figures[case][ours], "at least", bound)

    times_as_fast(LEGACY, PEERS, 6)
    for ours in (OURS, *FOREIGN):
        times_as_fast(HELD, STREAM_PEERS, 7, ours)
    times_as_fast(C_LEGACY, C_PEERS, 10)
    times_as_fast(PINNED, PINNED_PEERS, 1)
    for case, bound in RELEASED.items():
        table.target(f"{case}: ns, against 0.1.0 on an H200's host", figures[case][OURS], "at most", bound)
    from_c, pinned = figures[C_LEGACY], figures[PINNED]
    table.target(f"Pinned: times as fast as {UNCACHED}", pinned[UNCACHED] / pinned[OURS], "at least", 1000)
    table.target("A stack pair's time over the pool's", from_c[STACK] / from_c[OURS], "at most", 1)
    table.target("ns that recording adds to an operation", (from_c[RECORDING] - from_c[OURS]) / 2, "at most", 100)
    table.target("Driver calls a pair, counted on the simulated device", figures["Driver calls"][OURS], "at most", 0)


def tables(figures: Figures) -> Iterator[Table]:
    note = (
        f"ns, warm, the best of interleaved rounds: {PAIR_BYTES} bytes on the legacy stream or on a held stream, which "
        f"is one of the allocator's own unless said; and {PINNED_BYTES >> 20} MiB of pinned memory from Python."
    )
    table = Table("pairs", "One allocation and its free", "Allocator", dict.fromkeys(CASES, ",.0f"), note)
    for name in (OURS, *FOREIGN, *PEERS):
        if name == OURS or any(figures[case][name] > 0 for case in CASES):
            table.add(name, *(figures[case][name] for case in CASES))
    add_targets(table, figures)
    yield table
