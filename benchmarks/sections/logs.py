"""`gpualloc replay` on a very long log. Needs no GPU."""

import lzma
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import Figures, Measured, Table
from benchmarks.steps import TRACES
from benchmarks.workers import ROOT, Workers

CONTENDERS: list[str] = []
TRACE = "gpt2_ragged"
# The command line, then the process's own peak: `ru_maxrss` would start from its parent's.
SCRIPT = """
import atexit, re, runpy, sys
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status())[1]))
runpy.run_module("gpualloc", run_name="__main__")
"""


def write_log(path: Path, least_rows: int) -> int:
    """A real trace, then frees for what it leaves live, over and over. Returns the rows written."""
    header, *rows = lzma.decompress((TRACES / f"{TRACE}.csv.xz").read_bytes()).splitlines(keepends=True)
    last_row_of = {row.split(b",")[3]: row for row in rows}
    rows += [row.replace(b"allocate", b"free") for row in last_row_of.values() if b"allocate" in row]
    passes, text = -(-least_rows // len(rows)), b"".join(rows)
    with path.open("wb") as log:
        log.writelines([header, *[text] * passes])
    return passes * len(rows)


def replay(least_rows: int) -> tuple[int, float, float]:
    with tempfile.TemporaryDirectory() as folder:
        rows = write_log(log := Path(folder, "long.csv"), least_rows)
        command = [sys.executable, "-c", SCRIPT, "replay", str(log), "--simulate", "80GiB", "--json"]
        began = time.perf_counter()
        output = subprocess.check_output(command, cwd=ROOT, timeout=60)
        return rows, time.perf_counter() - began, int(output.split()[-1]) / 1024


def measure(workers: Workers, options: Namespace) -> Measured:
    workers.settle()
    for case, least_rows in {"short": 1_000_000, "long": 10_000_000}.items():
        yield (
            case,
            dict(zip(("rows", "seconds", "MiB"), replay(least_rows // (50 if options.quick else 1)), strict=True)),
        )


def tables(figures: Figures) -> Iterator[Table]:
    note = f"{TRACE} repeated in one plain file; the whole command, from start to exit."
    table = Table("logs", "Replay a long log", "Rows", {"Seconds": ".1f", "Peak host MiB": ".0f"}, note, simulated=True)
    for row in figures.values():
        table.add(f"{row['rows']:,.0f}", row["seconds"], row["MiB"])
    short, long = figures["short"], figures["long"]
    table.target("Host memory for the long log over that for the short one", long["MiB"] / short["MiB"], "at most", 1.1)
    yield table
