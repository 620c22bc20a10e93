"""Stream safety for Numba and PyCUDA, which tell an allocator nothing about streams.

Their memory is allocated on the legacy stream and used on any blocking stream. Two blocking streams are ordered only
by work that the legacy stream gets in between, and reuse on one stream queues none. So the first allocation after a
free records an event there: blocking streams finish what they have, and then go on. The host does not wait.
"""

import threading
import weakref

from gpualloc import Buffer, Pool
from gpualloc._bridge.queue import Queue

_unordered: "weakref.WeakSet[Pool]" = weakref.WeakSet()  # pools that have had a free since their last barrier
_lock = threading.RLock()  # no other thread may use its memory between the `discard` and the barrier


def allocate(pool: Pool, nbytes: int) -> Buffer:
    """Memory that any blocking stream may use."""
    buffer = pool.allocate(nbytes)
    with _lock:
        if pool in _unordered:
            _order_blocking_streams(pool)
    return buffer


def free(buffer: Buffer) -> None:
    """Makes no driver call and takes no lock, so the collector may run it anywhere."""
    _unordered.add(buffer.pool)
    buffer.free()


def _order_blocking_streams(pool: Pool) -> None:
    legacy = Queue.on(pool.device, None)
    if legacy.is_tied_to_capture():
        return  # a blocking stream is capturing, and any use of the legacy stream would break that
    try:
        _unordered.discard(pool)
        legacy.record()
    except BaseException:
        _unordered.add(pool)
        raise
