# Fences over whole contexts: the pool's own, and those of the peers that may touch its memory.
#
# Such a fence breaks any capture in its context, so none is recorded while one is under way: see devices/watch.pxd.

ctypedef int (*ReachTask)(SlowPath* slow, Reach* reach, uint64_t sequence) noexcept nogil


cdef int order_visit(SlowPath* slow, ReachTask task, uint64_t sequence) noexcept nogil:
    """Does the task in each context that has not finished `sequence`, and sums up how far they have come."""
    cdef Order* order = &slow.pool.order
    cdef Reach* reach = &order.home
    cdef Context* context
    cdef Scope scope
    cdef int status = OK
    if not slow.can_call:
        return OK
    if reach.events.finished < sequence:
        status = task(slow, reach, sequence)
    reach = reach.next
    while reach != NULL:
        context = &reach.context
        if not context.driver.is_alive(context):
            timeline_finish(slow.pool, &reach.events, UINT64_MAX)
        if status == OK and reach.events.finished < sequence:
            status = driver_status(context.driver.enter(context, &scope), "cuCtxPushCurrent")
            if status == OK:
                status = task(slow, reach, sequence)
                context.driver.leave(context, &scope)
        reach = reach.next
    order.recorded = order.finished = UINT64_MAX
    reach = &order.home
    while reach != NULL:
        order.recorded = min(order.recorded, reach.events.recorded)
        order.finished = min(order.finished, reach.events.finished)
        reach = reach.next
    return status


cdef bint held_stream_captures(SlowPath* slow) noexcept nogil:
    cdef Lane* lane = &slow.pool.legacy
    while lane != NULL and (not lane.attached or stream_is_outside_capture(slow, lane.stream)):
        lane = lane.next_made
    return lane != NULL


cdef bint quiet_begin(SlowPath* slow, Reach* reach) noexcept nogil:
    """Like `watch_enter`. Where captures may begin unseen, the streams that are safe to ask are asked as well."""
    if slow.is_captured or not watch_enter(&reach.context):
        return False
    if reach == &slow.pool.order.home and not reach.context.is_watched and held_stream_captures(slow):
        watch_leave()
        return False
    return True


cdef bint is_quiet(SlowPath* slow, Reach* reach) noexcept nogil:
    """Whether no capture is known to be under way. One may begin right afterwards."""
    if not quiet_begin(slow, reach):
        return False
    watch_leave()
    return True


cdef bint try_fence(SlowPath* slow, Reach* reach) noexcept nogil:
    """False if a capture forbids it."""
    if not quiet_begin(slow, reach):
        return False
    timeline_mark(slow.pool, &reach.events, &reach.context, NULL)
    watch_leave()
    return True


cdef int fence_context(SlowPath* slow, Reach* reach, uint64_t sequence) noexcept nogil:
    if reach.events.recorded < sequence:
        try_fence(slow, reach)
    return OK


cdef int poll_context(SlowPath* slow, Reach* reach, uint64_t sequence) noexcept nogil:
    timeline_poll(slow.pool, &reach.events, &reach.context)
    return OK


cdef int await_context(SlowPath* slow, Reach* reach, uint64_t sequence) noexcept nogil:
    """During a capture, it waits only for what was recorded before that began."""
    cdef Context* context = &reach.context
    cdef bint has_tried = reach.events.recorded < sequence and try_fence(slow, reach)
    if reach.events.recorded >= sequence or not has_tried:
        return timeline_await(slow, &reach.events, context, min(sequence, reach.events.recorded))
    sequence = order_tick(slow.pool)    # a driver before CUDA 12.5 has no such event
    slow_path_unlock(slow)
    cdef int status = driver_status(context.driver.synchronize(context), "cuCtxSynchronize")
    slow_path_relock(slow)
    if status == OK:
        timeline_finish(slow.pool, &reach.events, sequence)
    return status


cdef void order_fence(SlowPath* slow, uint64_t sequence) noexcept nogil:
    """Gives that stamp its event, if it has none and no capture forbids it."""
    cdef Order* order = &slow.pool.order
    if sequence > order.recorded and slow.may_fence and (order.wary_until == 0 or seconds_now() > order.wary_until):
        order_visit(slow, fence_context, sequence)


cdef void order_poll(SlowPath* slow) noexcept nogil:
    if slow.pool.order.finished < slow.pool.order.recorded:
        order_visit(slow, poll_context, slow.pool.order.recorded)


cdef int order_await(SlowPath* slow, uint64_t sequence) noexcept nogil:
    """The host waits without the lock. A capture may keep the stamp from finishing."""
    return order_visit(slow, await_context, sequence)


cdef bint order_is_idle(SlowPath* slow) noexcept nogil:
    """Whether no stream has any work now."""
    cdef uint64_t now = slow.pool.order.clock
    order_fence(slow, now)
    slow_path_pause(slow)           # even an idle device takes a moment to pass an event
    order_poll(slow)
    return now <= slow.pool.order.finished


cdef void order_await_briefly(SlowPath* slow, uint64_t sequence, double seconds) noexcept nogil:
    """For a caller that can do without, and so must not hang on work that is itself waiting for the caller."""
    cdef double deadline = seconds_now() + seconds
    order_fence(slow, sequence)
    while slow.pool.order.finished < sequence <= slow.pool.order.recorded and seconds_now() < deadline:
        slow_path_nap(slow)
        order_poll(slow)


cdef int stream_await(SlowPath* slow, Lane* waiter, Timeline* line, uint64_t sequence) noexcept nogil:
    """On the GPU, for a stamp that is recorded in the pool's own context."""
    cdef Context* context = &slow.pool.context
    if sequence <= line.finished:
        return OK
    cdef void* event = mark_covering(line, sequence).event
    return driver_status(context.driver.stream_wait_event(context, waiter.stream, event), "cuStreamWaitEvent")


cdef bint order_reaches(PoolState* pool, uint64_t context_id) noexcept nogil:
    cdef Reach* reach = &pool.order.home
    while reach != NULL and reach.context.id != context_id:
        reach = reach.next
    return reach != NULL


cdef bint order_is_held_up_by_others(PoolState* pool) noexcept nogil:
    """By a capture that another thread will end."""
    cdef Reach* reach = &pool.order.home
    while reach != NULL and not watch_may_clear(&reach.context):
        reach = reach.next
    return reach != NULL


cdef void order_add_peer(PoolState* pool, Reach* peer) noexcept nogil:
    """`peer` is zeroed but for its context, which could not touch what was freed before."""
    peer.context.driver.retain(&peer.context)
    peer.events.recorded = peer.events.finished = order_tick(pool)
    peer.next = pool.order.home.next
    pool.order.home.next = peer


cdef void order_destroy(SlowPath* slow) noexcept nogil:
    cdef Reach* home = &slow.pool.order.home
    cdef Reach* peer
    cdef Scope scope
    if slow.can_call:
        timeline_destroy(&home.events, &home.context)
    while home.next != NULL:
        peer = home.next
        home.next = peer.next
        if peer.context.driver.enter(&peer.context, &scope) == DRIVER_OK:
            timeline_destroy(&peer.events, &peer.context)
            peer.context.driver.leave(&peer.context, &scope)
        peer.context.driver.release(&peer.context)
        free(peer)


cdef void order_forget(PoolState* pool) noexcept nogil:
    """The pool's context has been destroyed with its work and its events, so every stamp, now and to come, is over."""
    cdef Lane* lane = &pool.legacy
    pool.order.recorded = pool.order.finished = UINT64_MAX
    timeline_finish(pool, &pool.order.home.events, UINT64_MAX)
    while lane != NULL:
        timeline_finish(pool, &lane.events, UINT64_MAX)
        lane = lane.next_made
