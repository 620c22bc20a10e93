"""The trace and the device that `replay` and `report` were asked for."""

import argparse
from pathlib import Path

from gpualloc import SimulatedDevice, traces
from gpualloc._base.sizes import format_size, parse_size
from gpualloc.cli._terminal import progress_bar
from gpualloc.traces._replay.run import LARGEST_CARD, roomy_card

_BUNDLED_TRACE = Path(traces.__file__).with_name("cupy_analytics.csv.xz")


def load_trace(args: argparse.Namespace) -> traces.Trace:
    _limit_bytes(args)  # a mistyped size should not wait for a long file
    if args.simulate is not None and args.simulate > LARGEST_CARD:
        raise ValueError(f"--simulate takes a card of at most {format_size(LARGEST_CARD)}")
    path = _BUNDLED_TRACE if args.trace is None else "/dev/stdin" if args.trace == "-" else args.trace
    with progress_bar("Reading") as progress:
        return traces.load(path, device=args.snapshot_device, progress=progress)


def simulated_device(args: argparse.Namespace, trace: traces.Trace) -> SimulatedDevice:
    """Unless its size was given, one with room for the trace and for the limit."""
    ample = roomy_card(max(trace.peak_live_bytes, _limit_bytes(args)))
    return SimulatedDevice(ample if args.simulate is None else args.simulate)


def _limit_bytes(args: argparse.Namespace) -> int:
    """0 if there is no limit, or it is a share of the card."""
    return 0 if args.limit is None else parse_size(args.limit, "--limit", card_bytes=0)
