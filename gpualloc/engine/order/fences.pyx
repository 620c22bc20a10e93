cdef inline bint fence_has_finished(Fence* fence) noexcept nogil:
    return fence.lane == NULL or fence.sequence <= fence.lane.finished


cdef inline bint lane_has_caught_up(Lane* lane) noexcept nogil:
    return lane.stamped <= lane.finished


cdef inline bint lane_is_parked(Lane* lane) noexcept nogil:
    """It has frees with no event, and its stream may be gone."""
    return lane.stamped > lane.recorded and not lane.attached and not lane.is_graph


cdef void fences_add(PoolState* pool, Fence* fences, Lane* lane, uint64_t sequence) noexcept nogil:
    """A list starts with a Fence that is part of its block. Adding and copying need reserved nodes. In a long list a
    lane may come to stand twice, which costs a node and changes nothing."""
    cdef Fence* fence = fences
    cdef size_t looks = 0
    while fence != NULL and looks < pool.cutoffs.uses:
        if fence.lane == lane and fence.sequence != 0 and sequence != 0:
            fence.sequence = max(fence.sequence, sequence)
            return
        fence = fence.next
        looks += 1
    fence = fences
    if fences.lane != NULL:
        fence = <Fence*>store_take(&pool.fences)
        fence.next = fences.next
        fences.next = fence
    fence.lane = lane
    fence.sequence = sequence


cdef size_t fences_count(Fence* fences) noexcept nogil:
    cdef size_t count = 0
    while fences != NULL:
        count += 1
        fences = fences.next
    return count


cdef void fences_copy(PoolState* pool, Fence* target, Fence* source) noexcept nogil:
    target[0] = source[0]
    while source.next != NULL:
        target.next = <Fence*>store_take(&pool.fences)
        target, source = target.next, source.next
        target[0] = source[0]


cdef void fences_drop_next(PoolState* pool, Fence* fence) noexcept nogil:
    cdef Fence* dropped = fence.next
    fence.next = dropped.next
    store_give(&pool.fences, dropped)


cdef void fences_clear(PoolState* pool, Fence* fences) noexcept nogil:
    fences.lane = NULL
    while fences.next != NULL:
        fences_drop_next(pool, fences)


cdef void fences_prune(PoolState* pool, Fence* fences) noexcept nogil:
    """Drops those that have finished."""
    cdef Fence* fence = fences
    while fence.next != NULL:
        if fence_has_finished(fence.next):
            fences_drop_next(pool, fence)
        else:
            fence = fence.next
    if fence_has_finished(fences):
        fences.lane = NULL
        if fences.next != NULL:
            fences.lane = fences.next.lane
            fences.sequence = fences.next.sequence
            fences_drop_next(pool, fences)


cdef inline Mark* mark_at(Lane* lane, int position) noexcept nogil:
    return &lane.marks[(lane.oldest_mark + position) % MARK_COUNT]


cdef Mark* mark_covering(Lane* lane, uint64_t sequence) noexcept nogil:
    cdef int position = 0
    while mark_at(lane, position).sequence < sequence:
        position += 1
    return mark_at(lane, position)


cdef int lane_mark(SlowPath* slow, Lane* lane) noexcept nogil:
    """The stream must be alive, and not capturing."""
    cdef Context* context = &slow.pool.context
    cdef int status = OK
    if lane.mark_count >= slow.pool.cutoffs.marks:
        lane_poll(slow, lane)
    # A full ring moves its newest event forward: the older ones stay, so that a busy stream is seen to progress.
    cdef int position = lane.mark_count - (lane.mark_count >= slow.pool.cutoffs.marks)
    cdef Mark* mark = mark_at(lane, position)
    if mark.event == NULL:
        status = driver_status(context.driver.event_create(context, &mark.event), "cuEventCreate")
    if status == OK:
        status = driver_status(context.driver.event_record(context, mark.event, lane.stream), "cuEventRecord")
    if status == OK:
        lane.mark_count = position + 1
        mark.sequence = lane.recorded = lane.clock
        lane.clock += 1
    return status


cdef bint stream_is_outside_capture(SlowPath* slow, void* stream) noexcept nogil:
    cdef Context* context = &slow.pool.context
    cdef CaptureStatus capture
    if not slow.can_call:
        return False
    return context.driver.stream_capture_status(context, stream, &capture) == DRIVER_OK and capture == NOT_CAPTURING


cdef void lane_publish(SlowPath* slow, Lane* lane) noexcept nogil:
    """Marks its latest frees, if that is safe now."""
    if lane.stamped > lane.recorded and lane.attached and stream_is_outside_capture(slow, lane.stream):
        lane_mark(slow, lane)      # if it fails, those frees stay out of other lanes' reach until the next try


cdef void lane_finish(Lane* lane, uint64_t sequence) noexcept nogil:
    """Notes that its work up to there has ended."""
    lane.finished = max(lane.finished, sequence)
    lane.recorded = max(lane.recorded, sequence)
    lane.pool.progress += 1
    while lane.mark_count > 0 and mark_at(lane, 0).sequence <= lane.finished:
        lane.mark_count -= 1
        if lane.mark_count > 0:     # a lane that keeps up needs only one event
            lane.oldest_mark = (lane.oldest_mark + 1) % MARK_COUNT


cdef void lane_poll(SlowPath* slow, Lane* lane) noexcept nogil:
    cdef Context* context = &slow.pool.context
    while slow.can_call and lane.mark_count > 0:
        if context.driver.event_query(context, mark_at(lane, 0).event) != DRIVER_OK:
            return
        lane_finish(lane, mark_at(lane, 0).sequence)


cdef int stream_await(SlowPath* slow, Lane* waiter, Lane* lane, uint64_t sequence) noexcept nogil:
    """These need a fence that has been recorded. The host waits without the lock."""
    if lane == waiter or sequence <= lane.finished:
        return OK
    cdef Context* context = &slow.pool.context
    cdef void* event = mark_covering(lane, sequence).event
    return driver_status(context.driver.stream_wait_event(context, waiter.stream, event), "cuStreamWaitEvent")


cdef int stream_await_all(SlowPath* slow, Lane* waiter, Fence* fences) noexcept nogil:
    cdef int status = OK
    while status == OK and fences != NULL and fences.lane != NULL:
        status = stream_await(slow, waiter, fences.lane, fences.sequence)
        fences = fences.next
    return status


cdef int host_await(SlowPath* slow, Lane* lane, uint64_t sequence) noexcept nogil:
    if sequence <= lane.finished:
        return OK
    cdef Context* context = &slow.pool.context
    cdef Mark mark = mark_covering(lane, sequence)[0]
    slow_path_unlock(slow)             # the event may be recorded again meanwhile, but only for later work
    cdef int status = driver_status(context.driver.event_synchronize(context, mark.event), "cuEventSynchronize")
    slow_path_relock(slow)
    if status == OK:
        lane_finish(lane, mark.sequence)
    return status


cdef int host_await_context(SlowPath* slow) noexcept nogil:
    """For all of the context's work, without the lock. It breaks any capture that is under way. Gives the driver's
    code."""
    slow_path_unlock(slow)
    cdef int code = slow.pool.context.driver.synchronize(&slow.pool.context)
    slow_path_relock(slow)
    return code
