"""Records programs' allocations on a GPU, all at once, as traces for the benchmarks."""

import argparse
import lzma
import multiprocessing
import sys
import tempfile
from pathlib import Path

import gpualloc
from benchmarks import programs
from benchmarks.steps import TRACES, Steps, load

SEED = 17  # the pool is tuned on recordings with seeds 7, 11 and 13, and never on these


def write_compactly(steps: Steps, path: Path) -> None:
    """RMM's log format, with no times, and with blocks and streams numbered anew: it packs to a third."""
    rows = ["Thread,Time,Action,Pointer,Size,Stream\n"]
    for is_free, slot, nbytes, stream in zip(*(column.tolist() for column in steps), strict=True):
        handle = 16 * stream  # 1 and 2 are CUDA's names for default streams
        rows.append(f"0,00:00:00.000000,{'free' if is_free else 'allocate'},{slot + 1:#x},{nbytes},{handle:x}\n")
    path.write_bytes(lzma.compress("".join(rows).encode()))


def record(name: str, seed: int, into: Path) -> None:
    gpualloc.install()
    if not programs.uses_cupy(name):
        programs.configure_torch()
    with tempfile.TemporaryDirectory() as folder:
        with gpualloc.default_pool().record(log := Path(folder, "log.csv")):
            programs.run(name, seed)
        steps = load(log)
    write_compactly(steps, into / f"{name}.csv.xz")
    print(f"{name}: {steps.length:,} operations, {steps.peak_live_bytes >> 20:,} MiB live at the peak")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.record", description=__doc__)
    parser.add_argument("names", nargs="+", choices=programs.PROGRAMS, metavar="PROGRAM")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--into", type=Path, default=TRACES, metavar="FOLDER")
    arguments = parser.parse_args()
    if not arguments.into.is_dir():
        parser.error(f"--into {arguments.into} is not a folder")
    jobs = [(name, arguments.seed, arguments.into) for name in arguments.names]
    processes = [multiprocessing.get_context("spawn").Process(target=record, args=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return int(any(process.exitcode for process in processes))


if __name__ == "__main__":
    sys.exit(main())
