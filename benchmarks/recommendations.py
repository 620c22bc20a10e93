"""Checks the recommended limit, and the search for leaks, on traces of steady jobs. Needs no GPU.

    python -m benchmarks.recommendations [--orders N] [TRACE ...]

The limit must stay within 1.12 times peak live, and hold with the frees in orders that did not help to choose it.
"""

import argparse
import sys
import time
from pathlib import Path

from gpualloc import Pool, SimulatedDevice, traces
from gpualloc.traces._replay.recommended import recommended_limit, reordering
from gpualloc.traces._replay.smallest import card_for_search, completes, smallest_limit
from gpualloc.traces._report.findings import Findings

BUNDLED = sorted(Path(__file__).with_name("traces").glob("*.csv.xz"))
WIDEST_MARGIN = 1.12
FIRST_SEED = 1000


def check(path: Path, orders: int) -> bool:
    trace = traces.load(path)
    device = SimulatedDevice(card_for_search(trace))
    started = time.process_time()
    smallest = smallest_limit(trace, device)
    limit = recommended_limit(trace, smallest)
    seconds = time.process_time() - started
    seeds = range(FIRST_SEED, FIRST_SEED + orders)
    survived = sum(completes(trace, Pool(device, limit=limit), reordering(seed)) for seed in seeds)
    leaks, live = len(Findings(trace).leaks), trace.peak_live_bytes
    holds = limit <= WIDEST_MARGIN * live and survived == orders and not leaks
    print(
        f"{path.name:24} {smallest / live:8.3f} {limit / live:11.3f} {f'{survived}/{orders}':>8} {leaks:5} "
        f"{seconds:7.1f}  {'ok' if holds else 'FAILED'}",
        flush=True,
    )
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", metavar="TRACE", nargs="*", type=Path, default=BUNDLED)
    parser.add_argument("--orders", metavar="N", type=int, default=10, help="how many orders of frees to try")
    args = parser.parse_args()
    print(f"{'limit / peak live':24} smallest recommended   orders leaks   CPU s")
    return sum(not check(path, args.orders) for path in args.traces) > 0


if __name__ == "__main__":
    sys.exit(main())
