"""One allocation and its free: from Python, from C, and of pinned memory."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpualloc
from benchmarks import native
from benchmarks.contenders import ASYNC, BASELINE, EXPANDABLE, OURS, TORCH
from benchmarks.results import Figures, Measured, Table
from benchmarks.timing import PAIR_BYTES, c_pair, python_pair, time_c_pairs, time_method, time_statement
from benchmarks.workers import Workers

C_PEERS = [TORCH, EXPANDABLE, ASYNC, "RMM"]
STREAM_PEERS = ["CuPy", *C_PEERS, "cuda.core"]
PEERS = [*STREAM_PEERS, "PyCUDA"]
PINNED_PEERS = ["CuPy", TORCH]
BUILDS = [OURS, BASELINE]
CONTENDERS = [*BUILDS, *PEERS]

LEGACY, HELD, C_LEGACY, C_HELD, PINNED = CASES = ("Python, legacy", "Python, held", "C, legacy", "C, held", "Pinned")
FOREIGN = {f"{OURS}, {library}'s stream": library for library in ("CuPy", TORCH)}
STACK, RECORDING = f"{OURS}, Stack", f"{OURS}, recording"
PINNED_BYTES = 64 << 20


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


def measure(workers: Workers, options: Namespace) -> Measured:
    cases: dict[str, dict[str, Any]] = {
        LEGACY: {name: (name, python_pair) for name in (*BUILDS, *PEERS)},
        HELD: {name: (name, python_pair, True) for name in (*BUILDS, *STREAM_PEERS)},
        C_LEGACY: {name: (name, c_pair) for name in (*BUILDS, *C_PEERS)},
        C_HELD: {name: (name, c_pair, True) for name in (*BUILDS, *C_PEERS)},
        PINNED: {name: (name, time_method, "pinned_pair", PINNED_BYTES) for name in (*BUILDS, *PINNED_PEERS)},
    }
    cases[HELD] |= {label: (library, pair_on_library_stream) for label, library in FOREIGN.items()}
    cases[C_LEGACY] |= {f"{name}, Stack": (name, stack_pair) for name in BUILDS} | {RECORDING: (OURS, recorded_pair)}
    for case, probes in cases.items():
        yield case, workers.least(probes, options.rounds)


def tables(figures: Figures) -> Iterator[Table]:
    note = (
        f"ns, warm, the best of interleaved rounds: {PAIR_BYTES} bytes on the legacy stream or on a held stream, which "
        f"is one of the allocator's own unless said; and {PINNED_BYTES >> 20} MiB of pinned memory from Python."
    )
    table = Table("pairs", "One allocation and its free", "Allocator", dict.fromkeys(CASES, ",.0f"), note)
    for name in (OURS, *FOREIGN, STACK, RECORDING, *PEERS):
        if name == OURS or any(figures[case][name] > 0 for case in CASES):
            table.add(name, *(figures[case][name] for case in CASES))
    yield table
