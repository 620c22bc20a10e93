"""The host ranges that are registered with the driver.

The driver refuses overlapping registrations, and copies that run past the end of one. So a range is locked as disjoint,
counted segments, and a copy is cut at their edges.
"""

import contextlib
import os
import sys
import threading
from bisect import bisect_right
from collections.abc import Callable
from operator import attrgetter

from gpualloc._base.errors import DriverError
from gpualloc._memory import ranges
from gpualloc._memory.operands import address_space
from gpualloc._memory.ranges import HostRange
from gpualloc.devices import BaseDevice


class _Segment:  # not a dataclass: importing that module would be a third of gpualloc's import time
    def __init__(self, start: int, end: int, device: BaseDevice, owner: HostRange, is_ours: bool) -> None:
        self.start = start
        self.end = end
        self.device = device
        self.owner = owner  # the segment may outlast the registration that made it
        self.is_ours = is_ours  # False for memory that was page-locked already
        self.claims = 1


_tables: dict[int | None, list[_Segment]] = {}  # by address space, each sorted
_lock = threading.RLock()  # re-entrant, because the collector may drop a claim


class Claim:
    """Keeps segments registered until it is released or collected."""

    def __init__(self) -> None:
        self._segments: list[_Segment] = []

    def add(self, segment: _Segment) -> None:
        if segment.claims:  # the collector may have dropped its last claim since it was looked up
            segment.claims += 1
            self.adopt(segment)

    def adopt(self, segment: _Segment) -> None:
        self._segments.append(segment)

    def edges(self) -> list[int]:
        return [edge for segment in self._segments for edge in (segment.start, segment.end)]

    def release(self) -> None:
        while self._segments:
            with _lock:
                segment = self._segments[-1]
                if segment.claims == 1:
                    _remove(segment)
                segment.claims -= 1
                self._segments.pop()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:  # globals may be gone at exit
        if self._segments and not is_finalizing():
            with contextlib.suppress(DriverError):
                self.release()


def lock_pages(device: BaseDevice, host: HostRange) -> Claim:
    """Registers the parts of `host` that are not registered yet, and claims all of it."""
    claim, start, end = Claim(), host.address, host.address + host.nbytes
    with _lock:
        try:
            for segment in _overlapping(device, start, end):
                if ranges.is_callable(segment.device):
                    claim.add(segment)
                else:
                    _remove(segment)
            edges = [start, *claim.edges(), end]
            for gap_start, gap_end in zip(edges[::2], edges[1::2], strict=True):
                if gap_start < gap_end:
                    claim.adopt(_insert(device, gap_start, gap_end, host))
        except BaseException:
            claim.release()
            raise
    return claim


def claim_locked(device: BaseDevice, address: int, nbytes: int) -> Claim:
    """Claims the parts of a range that are registered."""
    claim = Claim()
    if _tables:
        with _lock:
            for segment in _overlapping(device, address, address + nbytes):
                claim.add(segment)
    return claim


def _position(table: list[_Segment], address: int) -> int:
    return bisect_right(table, address, key=attrgetter("end"))


def _overlapping(device: BaseDevice, start: int, end: int) -> list[_Segment]:
    table = _tables.get(address_space(device), [])
    return table[_position(table, start) : bisect_right(table, end - 1, key=attrgetter("start"))]


def _insert(device: BaseDevice, start: int, end: int, host: HostRange) -> _Segment:
    segment = _Segment(start, end, device, host, _register(device, start, end, host.read_only))
    table = _tables.setdefault(address_space(device), [])
    table.insert(_position(table, start), segment)
    return segment


def _register(device: BaseDevice, start: int, end: int, may_be_read_only: bool) -> bool:
    try:  # for writing if the pages allow it, since a writable view of the same bytes may come next
        ranges.register(device, start, end - start, False)
    except DriverError:
        if ranges.kind_at(device, start) and ranges.kind_at(device, end - 1):
            return False
        if not may_be_read_only:
            raise
        ranges.register(device, start, end - start, True)
    return True


def _remove(segment: _Segment) -> None:
    if segment.is_ours and ranges.is_callable(segment.device):
        ranges.unregister(segment.device, segment.start)
    space = address_space(segment.device)
    table = _tables.get(space, [])
    position = _position(table, segment.start)
    if table[position : position + 1] == [segment]:
        del table[position]
        if not table:
            del _tables[space]


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
