"""A sequence of allocations and frees, in the form that every contender replays."""

import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpualloc import traces

TRACES = Path(__file__).parent / "traces"
SYNTHETIC = "checkerboard"


class Steps(NamedTuple):
    frees: NDArray[np.uint8]  # 0 for an allocation
    slots: NDArray[np.uint32]  # which of the caller's handles holds the block
    sizes: NDArray[np.uint64]  # of frees too
    streams: NDArray[np.uint32]  # numbered from 0, the legacy stream

    @property
    def length(self) -> int:
        return len(self.slots)

    @property
    def slot_count(self) -> int:
        return int(self.slots.max()) + 1

    @property
    def stream_count(self) -> int:
        return int(self.streams.max()) + 1

    @property
    def peak_live_bytes(self) -> int:
        sizes = self.sizes.astype(np.int64)
        return int(np.where(self.frees, -sizes, sizes).cumsum().max())

    def stream_handles(self, handles: Sequence[int]) -> NDArray[np.uint64]:
        return np.array(handles, np.uint64)[self.streams]

    def first(self, count: int) -> "Steps":
        return Steps._make(column[:count] for column in self)


class PythonReplay:
    """`loops.Replay` for allocators with no C interface: a block is freed by dropping its object."""

    def __init__(self, allocate: Callable[[int, Any], object], steps: Steps, streams: Sequence[Any]) -> None:
        self._allocate = allocate
        self._held: list[object] = [None] * steps.slot_count
        on_streams = [streams[number] for number in steps.streams.tolist()]
        self._steps = list(
            zip(steps.frees.tolist(), steps.slots.tolist(), steps.sizes.tolist(), on_streams, strict=True)
        )

    def run(self) -> float:
        allocate, held = self._allocate, self._held
        began = time.perf_counter()
        for is_free, slot, nbytes, stream in self._steps:
            held[slot] = None if is_free else allocate(nbytes, stream)
        return time.perf_counter() - began

    def free_survivors(self) -> None:
        self._held = [None] * len(self._held)


def traces_in(folder: Path) -> dict[str, Path]:
    """By name, the short ones first."""
    found = {path.name.partition(".")[0]: path for path in folder.rglob("*.csv*")}
    return {name: found[name] for name in sorted(found, key=lambda name: (is_long(name), name))}


def is_long(name: str) -> bool:
    return name.endswith("_long")


@functools.cache
def load(path: Path) -> Steps:
    events = traces.load(path).events()
    columns = events["action"] == traces.FREE, events["slot"], events["nbytes"], events["stream"]
    return Steps(*map(np.ascontiguousarray, columns, (np.uint8, np.uint32, np.uint64, np.uint32)))
