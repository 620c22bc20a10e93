"""How long `import gpualloc` takes."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator

from benchmarks.results import Figures, Measured, Table
from benchmarks.workers import ROOT, Workers

CONTENDERS: list[str] = []
SCRIPT = """
from time import perf_counter
began = perf_counter()
import cuda.bindings.cydriver
between = perf_counter()
import gpualloc
print(between - began, perf_counter() - between)
"""


def milliseconds() -> list[float]:
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=ROOT, timeout=20)
    return [1000 * float(seconds) for seconds in output.split()]


def measure(workers: Workers, options: Namespace) -> Measured:
    workers.settle()
    bindings, ours = map(min, zip(*(milliseconds() for _ in range(options.rounds)), strict=True))
    yield "ms", {"cuda.bindings.cydriver": bindings, "gpualloc, after it": ours}


def tables(figures: Figures) -> Iterator[Table]:
    table = Table("imports", "Import time", "Import", {"ms": ".1f"}, "The best of several new interpreters.")
    for name, value in figures["ms"].items():
        table.add(name, value)
    yield table
