# Lists of fences, and the events that tell when they have finished.

from libc.stdint cimport uint64_t

from gpualloc.engine.state cimport Fence, Lane, PoolState, SlowPath

# A list starts with a Fence that is part of its block. Adding and copying need reserved nodes.
cdef void fences_add(PoolState* pool, Fence* fences, Lane* lane, uint64_t sequence) noexcept nogil
cdef size_t fences_count(Fence* fences) noexcept nogil
cdef void fences_copy(PoolState* pool, Fence* target, Fence* source) noexcept nogil
cdef void fences_drop_next(PoolState* pool, Fence* fence) noexcept nogil
cdef void fences_clear(PoolState* pool, Fence* fences) noexcept nogil
cdef void fences_prune(PoolState* pool, Fence* fences) noexcept nogil       # drops those that have finished

cdef int lane_mark(SlowPath* slow, Lane* lane) noexcept nogil     # the stream must be alive, and not capturing
cdef bint stream_is_outside_capture(SlowPath* slow, void* stream) noexcept nogil
cdef void lane_publish(SlowPath* slow, Lane* lane) noexcept nogil     # marks its latest frees, if that is safe now
cdef void lane_poll(SlowPath* slow, Lane* lane) noexcept nogil
cdef void lane_finish(Lane* lane, uint64_t sequence) noexcept nogil     # notes that its work up to there has ended

# These need a fence that has been recorded. The host waits without the lock.
cdef int stream_await(SlowPath* slow, Lane* waiter, Lane* lane, uint64_t sequence) noexcept nogil
cdef int host_await(SlowPath* slow, Lane* lane, uint64_t sequence) noexcept nogil
cdef int stream_await_all(SlowPath* slow, Lane* waiter, Fence* fences) noexcept nogil
# For all of the context's work, without the lock. It breaks any capture that is under way. Gives the driver's code.
cdef int host_await_context(SlowPath* slow) noexcept nogil


cdef inline bint fence_has_finished(Fence* fence) noexcept nogil:
    return fence.lane == NULL or fence.sequence <= fence.lane.finished


cdef inline uint64_t lane_stamp(Lane* lane) noexcept nogil:
    lane.stamped = lane.clock
    return lane.clock


cdef inline bint lane_has_caught_up(Lane* lane) noexcept nogil:
    return lane.stamped <= lane.finished


cdef inline bint lane_is_parked(Lane* lane) noexcept nogil:
    """It has frees with no event, and its stream may be gone."""
    return lane.stamped > lane.recorded and not lane.attached and not lane.is_graph
