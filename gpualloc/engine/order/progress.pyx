# Learning, or waiting for, what the lanes have finished.


cdef inline void lanes_tidy(SlowPath* slow) noexcept nogil:
    """Without this, a program that never misses would keep a lane awake for every stream that it has had."""
    if slow.pool.space.lane_count > 2 * slow.pool.lanes_after_tidy + slow.pool.cutoffs.unused_lanes:
        lanes_gather(slow, NULL)


cdef void lanes_poll(SlowPath* slow, Lane* spared) noexcept nogil:
    """Learns what has finished. `spared` needs no event for its own sake, so it gets none."""
    graphs_reap(slow.pool)
    cdef Lane* lane = slow.pool.space.lanes
    while lane != NULL:
        if lane != spared:
            lane_publish(slow, lane)
        lane_poll(slow, lane)
        lane = lane.next
    spaces_drain(slow.pool)


cdef void lane_settle_retiring(Lane* lane) noexcept nogil:
    """Passes on, to be unmapped, the old addresses of moved pages that the lane has finished with."""
    cdef Block* block
    while lane.oldest_retiring != NULL and fence_has_finished(&lane.oldest_retiring.fence):
        block = lane.oldest_retiring
        lane.oldest_retiring = block.next
        block.next = block.heap.retired
        block.heap.retired = block


cdef void settle_caches(PoolState* pool, Lane* lane) noexcept nogil:
    cdef Cache* cache
    cdef size_t position
    cdef int number
    heap_settle_bins(pool, lane)
    # A lane that has caught up may also hold fresh pages, which never had a fence to finish.
    if lane.settled != lane.finished or lane_has_caught_up(lane):
        lane.settled = lane.finished
        for position in range(lane.other_count + 1):
            cache = cache_numbered(lane, position)
            for number in range(HEAP_COUNT if cache != NULL else 0):
                heap_settle(pool, &cache.indexes[number])


cdef void heaps_settle_pending(PoolState* pool) noexcept nogil:
    cdef Heap* heap = first_heap(pool)
    while heap != NULL:
        heap_settle_pending(pool, heap)
        heap = next_heap(heap)


cdef void lanes_gather(SlowPath* slow, Lane* spared) noexcept nogil:
    """Empties every bin, and makes what has finished ready for any lane. `spared` keeps its ranges."""
    cdef PoolState* pool = slow.pool
    cdef int number
    lanes_poll(slow, spared)
    cdef Lane* lane = pool.space.lanes
    while lane != NULL:
        lane_settle_retiring(lane)
        if lane == spared:
            heap_empty_bins(pool, lane)
        elif lane.cache != NULL:
            settle_caches(pool, lane)
        lane = lane.next
    heaps_settle_pending(pool)
    for number in range(HEAP_COUNT if spared != NULL and spared.is_graph else 0):   # it has a space of its own
        heap_settle_pending(pool, &spared.space.heaps[number])
    lanes_put_to_sleep(pool, spared)


cdef int lanes_await(SlowPath* slow) noexcept nogil:
    """Blocks until every free so far has finished, except those that a capture or a graph holds up."""
    cdef int status = OK
    if not slow.can_call:
        return OK
    lanes_poll(slow, NULL)
    cdef Lane* lane = slow.pool.space.lanes
    while lane != NULL and status == OK:
        lane.pins += 1
        if lane_is_parked(lane):
            unpark(slow, lane)
        if lane.mark_count > 0:
            status = host_await(slow, lane, lane.recorded)
        lane.pins -= 1
        lane = lane.next
    while status == OK and spend_patience(slow.pool):
        slow_path_nap(slow)
        lanes_poll(slow, NULL)
    return status or vacate_released(slow)


cdef bint spend_patience(PoolState* pool) noexcept nogil:
    """Owners destroy a private space's graphs as they release it, but the driver tells of that a little later."""
    cdef bint is_worth_waiting = False
    cdef Space* space = pool.space.next
    while space != NULL:
        if space.release_number != 0 and space.patience > 0:
            space.patience -= 1
            is_worth_waiting = True
        space = space.next
    return is_worth_waiting


cdef int vacate_released(SlowPath* slow) noexcept nogil:
    """Some graphs are never destroyed, such as all of PyTorch's once one has been put in debug mode.

    Only the whole context can tell that their last launch is over, and waiting for it breaks a capture that the pool
    does not know of. So this comes after the patience.
    """
    cdef uint64_t latest = slow.pool.releases
    cdef Space* space = slow.pool.space.next
    while space != NULL and space.release_number == 0:
        space = space.next
    if space == NULL or lanes_refuse_capture(slow) != OK:
        return OK
    cdef int status = driver_status(host_await_context(slow), "cuCtxSynchronize")
    space = slow.pool.space.next if status == OK else NULL
    while space != NULL:
        if 0 < space.release_number <= latest:
            space_vacate(slow.pool, space)
        space = space.next
    return status


cdef bint lanes_are_capturing(SlowPath* slow) noexcept nogil:
    """Of those whose streams are known to be alive."""
    cdef Lane* lane = &slow.pool.legacy
    while lane != NULL and (not lane.attached or stream_is_outside_capture(slow, lane.stream)):
        lane = lane.next_made
    return lane != NULL


cdef int lanes_refuse_capture(SlowPath* slow) noexcept nogil:
    """INVALID_STREAM if one is known to be under way. A stream that the pool does not hold can be asked only while a
    live block of its graph vouches for it."""
    cdef Context* context = &slow.pool.context
    cdef Lane* lane = &slow.pool.legacy
    cdef CaptureStatus capture = NOT_CAPTURING
    cdef int code = DRIVER_OK
    while lane != NULL and code == DRIVER_OK and capture == NOT_CAPTURING:
        if lane.attached or (lane.space.backing == BORROWED and lane.blocks > 0):
            code = context.driver.stream_capture_status(context, lane.stream, &capture)
        lane = lane.next_made
    if code == DRIVER_CAPTURE_IMPLICIT or capture != NOT_CAPTURING:
        return INVALID_STREAM
    return driver_status(code, "cuStreamIsCapturing")


cdef void unpark(SlowPath* slow, Lane* lane) noexcept nogil:
    """With no stream to record on, only the whole context can be waited for, and that would break a capture."""
    cdef uint64_t sequence = lane.clock
    if lanes_are_capturing(slow) or any_graph_exists():
        return
    lane.clock += 1
    if host_await_context(slow) == DRIVER_OK:
        lane_finish(lane, sequence)
