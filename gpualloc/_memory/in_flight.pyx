"""Queues work, and keeps objects alive for as long as that work, or its graph, may touch their memory.

No thread watches for the end. What has finished is let go by later transfers, by each full garbage collection, and
by a pool that is out of memory.
"""

cimport cython

import gc
import os
import threading
from collections import deque
from functools import partial

from gpualloc._base.errors import DriverError
from gpualloc._memory import clean_ups
from gpualloc._memory.ranges import is_callable

cdef enum:
    OLDEST_GENERATION = 2
    MOST_UNFINISHED = 4             # streams, and graphs, that one transfer asks in vain; the next goes on from there


@cython.final
@cython.auto_pickle(False)
@cython.internal
cdef class Waiting:
    """A line of (end, kept objects) for each stream or graph, in the order in which the ends pass."""

    cdef object arrivals            # not in a line yet, so that adding never waits for the lock
    cdef dict lines
    cdef object turns               # the keys of `lines`; the first is asked next

    def __cinit__(self):
        self.arrivals, self.lines, self.turns = deque(), {}, deque()

    cdef int collect(self, first_key, bint asks_all, list finished) except -1:
        cdef Py_ssize_t unfinished = 0
        while self.arrivals:
            key, end, kept = self.arrivals.popleft()
            if key not in self.lines:
                self.lines[key] = deque()
                self.turns.append(key)
            self.lines[key].append((end, kept))
        advance(self.lines.get(first_key), finished)
        while unfinished < len(self.turns) and (asks_all or unfinished < MOST_UNFINISHED):
            line = self.lines[self.turns[0]]
            advance(line, finished)
            if line:
                self.turns.rotate(-1)
                unfinished += 1
            else:
                del self.lines[self.turns.popleft()]
        return 0


cdef int advance(line, list finished) except -1:
    while line and line[0][0].has_passed():
        finished.append(line.popleft())
    return 0


cdef Waiting streams, graphs        # by device and stream handle; by device and capture id
cdef object collecting              # a lock


def _start_afresh():
    global streams, graphs, collecting
    streams, graphs, collecting = Waiting(), Waiting(), threading.Lock()


_start_afresh()
os.register_at_fork(after_in_child=_start_afresh)


def release_finished(queue=None, *, bint everywhere=False):
    """Asks `queue` and a few other streams and graphs, so that the cost does not grow with their number."""
    if not (streams.arrivals or streams.lines or graphs.arrivals or graphs.lines) or not collecting.acquire(False):
        return
    cdef list finished = []         # dropped after the lock, because that runs other people's destructors
    try:
        streams.collect(None if queue is None else (queue.device, queue.handle), everywhere, finished)
        graphs.collect(None, everywhere, finished)
    finally:
        collecting.release()


def _on_collection(phase, details):
    if phase == "start" and details["generation"] == OLDEST_GENERATION:
        release_finished(everywhere=True)


cdef int wait_or_keep(queue, list kept) except -1:
    """If the wait fails, its error is raised, and `kept` lasts until a wait for the whole device has succeeded."""
    try:
        queue.synchronize()
    except DriverError:
        clean_ups.finish(partial(_outlast_all_work, queue.device, kept))
        raise
    return 0


def _outlast_all_work(device, kept):
    if is_callable(device):
        device.synchronize()


def run(queue, work, list calls not None, list kept not None, list followers not None):
    """Calls `work`, a method of `queue`, with each tuple of `calls`.

    `followers` has (queue, owner) for each side that is not in `kept`, since its own queue can wait for the work.
    """
    capture_id = queue.capture_id() if kept else None     # there are no followers during a capture
    if kept and _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)
    if capture_id is not None:
        key = queue.device, capture_id
        line = graphs.lines.get(key)
        graphs.arrivals.append((key, line[0][0] if line else queue.watch_graph(), kept))
    try:
        for arguments in calls:
            work(*arguments)
    finally:
        try:
            if kept and capture_id is None:
                streams.arrivals.append(((queue.device, queue.handle), queue.record(), kept))
            for follower, _ in followers:
                follower.follow(queue)
        except BaseException:
            if capture_id is None:  # nothing else protects the memory now
                wait_or_keep(queue, [kept, followers])
            raise


def run_and_wait(queue, work, list calls not None, list kept not None):
    try:
        for arguments in calls:
            work(*arguments)
    finally:
        wait_or_keep(queue, kept)
