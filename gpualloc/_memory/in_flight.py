"""Keeps objects alive for as long as queued work, or a graph, may touch their memory.

No thread watches for the end. What has finished is let go by the next transfer, and by each full garbage collection,
which a pool runs before it reports that it is out of memory.
"""

import gc
import os
import threading
from collections import deque

from gpualloc._objects.queue import Event, GraphEnd, Queue
from gpualloc.devices import BaseDevice

_OLDEST_GENERATION = 2

_by_stream: dict[tuple[BaseDevice, int], deque[tuple[Event, object]]] = {}  # each in the order in which it finishes
_by_capture: dict[tuple[BaseDevice, int], tuple[GraphEnd, list[object]]] = {}
_arrivals: deque[tuple[tuple[BaseDevice, int], Event, object]] = deque()  # so that adding never waits for the lock
_releasing = threading.Lock()


def keep_until_done(queue: Queue, kept: object) -> None:
    """Call this once the work is queued."""
    _watch_collections()
    try:
        _arrivals.append(((queue.device, queue.handle), queue.record(), kept))
    except BaseException:
        queue.synchronize()
        raise


def keep_for_graph(queue: Queue, capture_id: int, kept: object) -> None:
    """Call this before the work is captured."""
    _watch_collections()
    key = queue.device, capture_id
    _, objects = _by_capture.get(key) or _by_capture.setdefault(key, (queue.watch_graph(), []))
    objects.append(kept)


def release_finished() -> None:
    if not (_arrivals or _by_stream or _by_capture) or not _releasing.acquire(blocking=False):
        return
    finished: list[object] = []  # dropped after the lock, because that runs other people's destructors
    try:
        while _arrivals:
            key, event, kept = _arrivals.popleft()
            _by_stream.setdefault(key, deque()).append((event, kept))
        for key, pending in list(_by_stream.items()):
            while pending and pending[0][0].has_passed():
                finished.append(pending.popleft())
            if not pending:
                del _by_stream[key]
        finished += [_by_capture.pop(key) for key, (end, _) in _by_capture.copy().items() if end.has_passed()]
    finally:
        _releasing.release()


def _on_collection(phase: str, details: dict[str, int]) -> None:
    if phase == "start" and details["generation"] == _OLDEST_GENERATION:
        release_finished()


def _watch_collections() -> None:
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def _forget_parent() -> None:
    global _releasing
    _releasing = threading.Lock()
    for held in (_arrivals, _by_stream, _by_capture):
        held.clear()


os.register_at_fork(after_in_child=_forget_parent)
