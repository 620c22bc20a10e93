"""Finds the stacks whose live bytes keep growing.

A run is cut into windows of equally many events. A stack's *floor* in a window is the least that it has live there, so
whatever each step takes and gives back does not count. A leak raises the floor again and again, up to the end. Warm-up
raises it early and then stops, and sizes that vary make it fall as often as it rises.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpualloc.traces._report.analysis import signed_bytes, sum_by_stack
from gpualloc.traces._report.steps import LEAST_STEPS, Steps
from gpualloc.traces._trace import Events, Trace

_WINDOWS = 16
_QUARTER = _WINDOWS // 4
_CLOSING_WINDOWS = 2  # in which a program may let go of everything
_LEAST_RISES = 4
_LEAST_ONE_WAY = 0.6  # the floor's rise, over the sum of its ups and downs
_LEAST_LATE_SHARE = 0.125  # of the rise, in the last quarter: half of what an even rate gives


class Growth(NamedTuple):
    stack: int
    nbytes: int  # live at the end of the growth
    blocks: int
    rate: float  # bytes a second, or an operation if the trace has no times
    step_bytes: float | None  # None if the trace shows no steps


class _Window(NamedTuple):
    moment: float  # of its end, in seconds or operations
    floor: NDArray[np.int64]  # these are by stack
    nbytes: NDArray[np.int64]  # at its end
    blocks: NDArray[np.int64]


def find_growth(trace: Trace, steps: Steps) -> list[Growth] | None:
    """The largest first. None if the trace is too short to tell."""
    # Within one training step the gradients pile up until the end, and yet nothing leaks.
    if len(trace._history) < _WINDOWS or (steps.marker is None and len(steps.starts) <= 1):
        return None
    windows, step_bytes = _measure(trace), _growth_a_step(trace, steps.starts)
    floors = np.array([window.floor for window in windows], float)
    found = []
    for stack in np.flatnonzero((np.diff(floors, axis=0) > 0).sum(axis=0) >= _LEAST_RISES).tolist():
        last = _WINDOWS - 1 - int(floors[::-1, stack][: _CLOSING_WINDOWS + 1].argmax())
        floor = floors[1 : last + 1, stack]  # every floor starts at nothing
        if _keeps_rising(floor):
            end, since = windows[last], last - 2 * _QUARTER
            elapsed = max(end.moment - windows[since].moment, 1e-6)
            rate = float(floors[last, stack] - floors[since, stack]) / elapsed
            each_step = None if step_bytes is None else max(float(step_bytes[stack]), 0)
            found.append(Growth(stack, int(end.nbytes[stack]), int(end.blocks[stack]), rate, each_step))
    return sorted(found, key=lambda growth: -growth.nbytes)


def _growth_a_step(trace: Trace, starts: NDArray[np.intp]) -> NDArray[np.float64] | None:
    """By stack, over whole steps, from the end of the first quarter to the closing windows."""
    if len(starts) < LEAST_STEPS:
        return None
    first, last = len(starts) // 4, (len(starts) - 1) * (_WINDOWS - _CLOSING_WINDOWS) // _WINDOWS
    return sum_by_stack(trace, range(starts[first], starts[last]), signed_bytes) / (last - first)


def _keeps_rising(floor: NDArray[np.float64]) -> bool:
    steps = np.diff(floor)
    return bool(
        (steps > 0).sum() >= _LEAST_RISES
        and steps.sum() >= _LEAST_ONE_WAY * np.abs(steps).sum()
        and steps[-_QUARTER:].sum() >= _LEAST_LATE_SHARE * steps.sum()
        and steps[-2 * _QUARTER : -_QUARTER].sum() > 0
    )


def _measure(trace: Trace) -> list[_Window]:
    nbytes, blocks = np.zeros(len(trace._stacks), np.int64), np.zeros(len(trace._stacks), np.int64)
    history = trace._history
    bounds = [0, *(history.start + len(history) * index // _WINDOWS for index in range(_WINDOWS + 1))]
    windows = []
    for start, stop in itertools.pairwise(bounds):
        floor, moment = nbytes.copy(), 0.0
        for events in trace._batches(start, stop):
            _advance(events, floor, nbytes, blocks)
            moment = int(events["time"][-1]) / (1e6 if trace._duration else 1)
        windows.append(_Window(moment, floor, nbytes.copy(), blocks.copy()))
    return windows[1:]  # the first only brought in the blocks that are older than the trace


def _advance(events: Events, floor: NDArray[np.int64], nbytes: NDArray[np.int64], blocks: NDArray[np.int64]) -> None:
    events = events[np.argsort(events["stack"], kind="stable")]
    stacks, starts = np.unique(events["stack"], return_index=True)
    changes = signed_bytes(events)
    running = changes.cumsum()
    lowest = np.minimum.reduceat(running, starts) - (running - changes)[starts]
    floor[stacks] = np.minimum(floor[stacks], nbytes[stacks] + lowest)
    nbytes[stacks] += np.add.reduceat(changes, starts)
    blocks[stacks] += np.add.reduceat(np.sign(changes), starts)
