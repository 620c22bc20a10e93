# Events on single streams. They only let memory come back sooner: the context's fence covers whatever gets none.


cdef inline bint lane_can_be_asked(Lane* lane) noexcept nogil:
    """Whether its stream is known to exist. The driver follows a dead handle unchecked."""
    if lane.is_graph or lane.ended_at != 0 or lane == &lane.pool.anywhere:
        return False
    return lane.attached > 0 or lane.pool.context.is_watched or <uintptr_t>lane.stream == PER_THREAD_STREAM


cdef bint stream_is_outside_capture(SlowPath* slow, void* stream) noexcept nogil:
    cdef Context* context = &slow.pool.context
    cdef CaptureStatus capture
    if not slow.can_call:
        return False
    return context.driver.stream_capture_status(context, stream, &capture) == DRIVER_OK and capture == NOT_CAPTURING


cdef bint handle_means_lane(Context* context, Lane* lane) noexcept nogil:
    """Not so for another thread's own stream."""
    cdef uint64_t stream_id = 0
    if lane.attached:
        return True
    return context.driver.stream_id(context, lane.stream, &stream_id) == DRIVER_OK and stream_id == lane.stream_id


cdef inline bint lane_lacks_event(Lane* lane) noexcept nogil:
    return lane.awaited > max(lane.events.recorded, lane.pool.order.finished)


cdef void lane_publish(SlowPath* slow, Lane* lane) noexcept nogil:
    """Gives its awaited stamp an event, if that is safe now."""
    cdef PoolState* pool = slow.pool
    cdef Context* context = &pool.context
    if lane.is_always_idle:
        timeline_finish(pool, &lane.events, order_tick(pool))
    if not lane_lacks_event(lane) or not lane_can_be_asked(lane) or not watch_enter_for(context, lane.stream):
        return
    if stream_is_outside_capture(slow, lane.stream) and handle_means_lane(context, lane):
        if not pool.space.reuses_in_order and context.driver.stream_query(context, lane.stream) == DRIVER_OK:
            timeline_finish(pool, &lane.events, order_tick(pool))   # so the host can have the memory again at once
        else:
            timeline_mark(pool, &lane.events, context, lane)
    watch_leave()


cdef uint64_t lane_seal(SlowPath* slow, Lane* lane) noexcept nogil:
    """A stamp after all the work now queued on the lane."""
    lane_wake(lane)
    if lane.ended_at != 0:
        return lane.ended_at
    lane.awaited = lane_stamp(slow.pool, lane)
    lane_publish(slow, lane)
    return lane.awaited


cdef void lane_seal_last(SlowPath* slow, Lane* lane) noexcept nogil:
    """For a stream that is about to go out of reach, if anything may come to wait for it alone."""
    if lane.uses > 0 or slow.pool.stacks != NULL or not slow.pool.space.reuses_in_order:
        lane_seal(slow, lane)


cdef void lane_poll(SlowPath* slow, Lane* lane) noexcept nogil:
    if slow.can_call:
        timeline_poll(slow.pool, &lane.events, &slow.pool.context)


cdef void lane_follow(SlowPath* slow, Lane* lane, uint64_t sequence) noexcept nogil:
    """Learns whether the lane's work up to that stamp has finished, and sees to it that an event will tell if not."""
    if work_has_finished(lane, sequence) or lane.is_graph:
        return
    if sequence > lane.events.recorded:
        lane.awaited = max(lane.awaited, sequence)
        lane_publish(slow, lane)
    if sequence > lane.events.recorded:
        order_fence(slow, sequence)
        order_poll(slow)
    lane_poll(slow, lane)


cdef int lane_await(SlowPath* slow, Lane* lane, uint64_t sequence) noexcept nogil:
    """The host waits for that work, without the lock. A capture or a graph may keep it from finishing."""
    lane_follow(slow, lane, sequence)
    if work_has_finished(lane, sequence) or lane.is_graph or not slow.can_call:
        return OK
    if sequence <= lane.events.recorded:
        return timeline_await(slow, &lane.events, &slow.pool.context, sequence)
    return order_await(slow, sequence)
