"""The limit and the card to give a job. Its next run will not make quite the same requests as the recorded one."""

import math
from collections.abc import Callable

import numpy as np

from gpualloc import Pool, SimulatedDevice
from gpualloc._base.sizes import format_size
from gpualloc.traces._read.source import Progress
from gpualloc.traces._replay.run import LARGEST_CARD, roomy_card
from gpualloc.traces._replay.smallest import STEP, completes, least_bytes
from gpualloc.traces._trace import FREE, Events, Trace

ALLOWANCE = 800 << 20  # a PyTorch job on an H100 holds about 780 MiB outside the pool
# A recording sees only what the whole card holds outside the pool. A context and its libraries stay below this.
_MOST_OWN_OUTSIDE = 3 << 30

_OVER_PEAK = 1.10
_RAISE = 1.01
_REORDERINGS = 2


def outside_bytes(trace: Trace) -> int:
    """What the job itself needs outside the pool."""
    return trace._outside_bytes if 0 < trace._outside_bytes <= _MOST_OWN_OUTSIDE else ALLOWANCE


def describe_outside(trace: Trace) -> str:
    source = "as recorded" if outside_bytes(trace) == trace._outside_bytes else "an allowance"
    return f"{format_size(outside_bytes(trace))} outside the pool ({source}), for the CUDA context and libraries"


def describe_others(trace: Trace) -> list[str]:
    """One remark, if the card was shared."""
    others = trace._outside_bytes - outside_bytes(trace)
    remark = "is taken to be other processes' and is not counted; add any of it that the job allocates past the pool"
    return [f"another {format_size(others)} that was in use on the card {remark}"] if others > 0 else []


def describe_how_to_size(trace: Trace) -> str:
    """For a trace that ends in a failed request."""
    spill = math.ceil(least_bytes(trace) / 2**30)  # as much again
    return (
        "a run that failed cannot size the job, as it never made its later requests. Record a whole run, with host "
        f"memory to fall back on: `gpualloc run --spill {spill}GiB --record whole.csv --sites PROGRAM`"
    )


def recommended_limit(
    trace: Trace, smallest: int, slack: float | None = None, progress: Progress | None = None
) -> int | None:
    """A tenth above the peak, or as much more as the trace needs with its frees in other orders."""
    limit = max(int(least_bytes(trace) * _OVER_PEAK) // STEP * STEP, _raised(smallest))
    device = SimulatedDevice(roomy_card(2 * limit))
    survived = 0
    while survived <= _REORDERINGS:
        if limit > LARGEST_CARD:
            return None
        if completes(trace, Pool(device, limit=limit, slack=slack), reordering(survived) if survived else None):
            survived += 1
        else:
            limit, survived = _raised(limit), 0
        if progress:
            progress(survived / (_REORDERINGS + 1))
    return limit


def reordering(seed: int) -> Callable[[Events], Events]:
    """Shuffles each run of frees, as another run of the collector or of autograd would."""
    random = np.random.default_rng(seed)

    def reorder(events: Events) -> Events:
        is_free = events["action"] == FREE
        runs = np.cumsum(~is_free) * 2 + is_free
        return events.take(np.lexsort((random.random(len(events)), runs)))

    return reorder


def _raised(limit: int) -> int:
    return max(int(limit * _RAISE) // STEP * STEP, limit + STEP)
