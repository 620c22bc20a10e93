# Learning, or waiting for, what the lanes have finished.

from gpualloc.engine.state cimport Lane, PoolState, SlowPath

cdef void lanes_poll(SlowPath* slow, Lane* spared) noexcept nogil
cdef void lanes_gather(SlowPath* slow, Lane* spared) noexcept nogil
cdef void heaps_settle_pending(PoolState* pool) noexcept nogil
cdef int lanes_await(SlowPath* slow) noexcept nogil
cdef bint lanes_are_capturing(SlowPath* slow) noexcept nogil    # of those whose streams are known to be alive
cdef int lanes_refuse_capture(SlowPath* slow) noexcept nogil    # INVALID_STREAM if one is known to be under way
cdef void lane_settle_retiring(Lane* lane) noexcept nogil


cdef inline void lanes_tidy(SlowPath* slow) noexcept nogil:
    """Without this, a program that never misses would keep a lane awake for every stream that it has had."""
    if slow.pool.space.lane_count > 2 * slow.pool.lanes_after_tidy + slow.pool.cutoffs.unused_lanes:
        lanes_gather(slow, NULL)
