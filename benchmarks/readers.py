"""Times the reader of logs, and compares the unpickler with the standard library's. Needs no GPU.

python -m benchmarks.readers [--snapshot PICKLE]
"""

import argparse
import contextlib
import io
import lzma
import multiprocessing
import pickle
import resource
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any

from gpualloc import traces
from gpualloc.traces._read.unpickle import unpickle

LOG = Path(__file__).with_name("traces") / "features_long.csv.xz"
HOSTILE = {
    "a huge memo index": lambda: b"\x80\x04Nr\x00\x00\x00\x08.",
    "a key of a million nested tuples": lambda: b"\x80\x04})" + b"\x85" * 1_000_000 + b"Ns.",
}


class NoGlobals:
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


class CompiledUnpickler(NoGlobals, pickle.Unpickler):
    pass


class PythonUnpickler(NoGlobals, pickle._Unpickler):
    """The only one whose opcodes can be overridden, and so given limits."""


UNPICKLERS: dict[str, Callable[[bytes], object]] = {
    "gpualloc": lambda data: unpickle(io.BytesIO(data)),
    "pickle.Unpickler": lambda data: CompiledUnpickler(io.BytesIO(data)).load(),
    "pickle._Unpickler": lambda data: PythonUnpickler(io.BytesIO(data)).load(),
}


def best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=5))


def extra_memory(reader: str, case: str) -> str:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with contextlib.suppress(traces.TraceError):
        UNPICKLERS[reader](HOSTILE[case]())
    return f"takes {(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10} MiB"


def outcome_in_child(reader: str, case: str) -> str:
    no_core_file = partial(resource.setrlimit, resource.RLIMIT_CORE, (0, 0))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), no_core_file) as child:
        try:
            return child.submit(extra_memory, reader, case).result()
        except BrokenProcessPool:
            return "crashes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--snapshot", metavar="PICKLE", type=Path, help="also time the readers on this, not packed")
    args = parser.parse_args()
    for case in HOSTILE:
        for reader in UNPICKLERS:
            print(f"{case}: {reader} {outcome_in_child(reader, case)}")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.csv")
        log.write_bytes(lzma.decompress(LOG.read_bytes()))
        rows = traces.load(log).operations
        print(f"a log: {best_seconds(partial(traces.load, log)) / rows * 1e9:,.0f} ns a row")
    if args.snapshot:
        data = args.snapshot.read_bytes()
        for reader, load in UNPICKLERS.items():
            print(f"the snapshot: {reader} {len(data) / 1e6 / best_seconds(partial(load, data)):.0f} MB/s")


if __name__ == "__main__":
    main()
