# What the pools do when they hear that a capture is about to begin, or a stream to be destroyed.

ctypedef void (*Response)(SlowPath* slow, void* stream) noexcept nogil


cdef bint is_concerned(PoolState* pool, uint64_t context_id) noexcept nogil:
    if is_forked(pool):
        return False
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef bint reaches = order_reaches(pool, context_id)
    lock_release(ticket)
    return reaches


cdef void tell_pools(uint64_t context_id, Response respond, void* stream) noexcept nogil:
    cdef PoolState* pool = registry_next(NULL) if not is_exiting() else NULL
    cdef SlowPath slow
    while pool != NULL:
        if is_concerned(pool, context_id) and slow_path_begin(&slow, pool) != FORKED:
            respond(&slow, stream)
            slow_path_end(&slow)
        pool = registry_next(pool)


cdef void fence_for_capture(SlowPath* slow, void* stream) noexcept nogil:
    """The last chance for a fence, without which the capture could not have what was freed before it."""
    lanes_poll(slow, NULL)


cdef void end_lanes_of(SlowPath* slow, void* stream) noexcept nogil:
    cdef Lane* lane = first_lane_of(slow.pool, stream)
    while lane != NULL:
        lane_wake(lane)             # so that it can be retired
        lane_stamp(slow.pool, lane)
        lane_seal_last(slow, lane)
        lane.ended_at = lane.stamped
        table_remove(&slow.pool.lanes.by_stream, &lane.by_stream)
        lane = first_lane_of(slow.pool, stream)


cdef void on_capture(uint64_t context_id, void* stream) noexcept nogil:
    tell_pools(context_id, fence_for_capture, stream)


cdef void on_stream_end(uint64_t context_id, void* stream) noexcept nogil:
    tell_pools(context_id, end_lanes_of, stream)


watch_listen(on_capture, on_stream_end)
