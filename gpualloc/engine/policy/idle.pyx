cdef size_t SMALLEST_PAGE = 2 * MIB
cdef size_t WORTH_RELEASING = 16        # a pool in use is left alone until one part in so many is unneeded
cdef size_t WORTH_A_WAIT = 256 * MIB
cdef double LONGEST_WAIT = 1            # seconds


cdef int pool_sample(PoolState* pool, Sample* sample) noexcept nogil:
    """A hit keeps one peak anyway, so watching costs it nothing."""
    if is_forked(pool):
        return FORKED
    cdef int* ticket = lock_acquire(&pool.lock)
    fold_peak(pool)
    sample[0] = Sample(pool.peaks.since_sample, pool.counters.live_bytes)
    pool.peaks.since_sample = 0
    lock_release(ticket)
    return OK


cdef bint pool_has_pending(PoolState* pool) noexcept nogil:
    cdef Heap* heap = first_heap(pool)
    while heap != NULL and heap.pending.bytes == 0:
        heap = next_heap(heap)
    return heap != NULL


cdef int release_share(SlowPath* slow, size_t needed) noexcept nogil:
    """The pool came to reserve what it has for its greatest demand, so a smaller one keeps the same proportion. For a
    program that goes on as before, that is all of it."""
    cdef PoolState* pool = slow.pool
    cdef size_t reserved = pool.counters.reserved_bytes
    cdef size_t demand = min(max(pool.paging.demand, pool.idling.demand, needed), reserved)
    pool.idling.demand = demand
    if needed >= demand - demand // WORTH_RELEASING:
        pool.idling.has_set_aside = False
        return OK
    cdef size_t keep = <size_t>(<double>reserved * needed / demand)
    cdef int status = trim_finished(slow, keep)
    if status == OK and pool.counters.reserved_bytes > keep:
        is_deferred = not pool.idling.has_set_aside and lanes_set_aside(pool, NULL)
        if is_deferred or pool_has_pending(pool):
            pool.idling.has_set_aside = True
            needed = <size_t>(<double>demand * pool.counters.reserved_bytes / reserved)     # the rest follows later
    if status == OK:
        pool.idling.demand = needed
        demand_reset(pool, needed)
    return status


cdef int pool_release_unneeded(PoolState* pool, size_t needed, bint is_in_use) noexcept nogil:
    cdef SlowPath slow
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return status
    needed = max(needed, pool.counters.peak_live_bytes, pool.peaks.since_sample)
    is_in_use |= needed > pool.counters.live_bytes
    if is_in_use:
        status = status or release_share(&slow, surplus(needed, pool.away.bytes))
    elif status == OK:
        status = trim_finished(&slow, 0)
        pool.idling.demand = live_on_card(pool)
        demand_reset(pool, live_on_card(pool))
    if status == OK and pool.host.spilled_bytes > 0:
        slow.may_fence = pool.context.is_watched
        lanes_poll(&slow, NULL)
        away_settle(&slow)
    if needed <= pool.counters.reserved_bytes + pool.away.bytes:    # or else the spike was within the period
        status = status or supply_end_spike(&slow)
    slow_path_end(&slow)
    return status


cdef void idle_uncrowd(SlowPath* slow, size_t freed) noexcept nogil:
    """After a free under CROWDS_CARD. The program's next call may be to cuBLAS and not to the pool, so a free that can
    end the crowding waits for that, unless the last such wait was in vain. Lesser ones release only what has finished,
    and so do not stall a job that lives at the end of the card."""
    cdef PoolState* pool = slow.pool
    cdef size_t room
    pool.idling.freed_while_crowding += freed
    if pool.idling.freed_while_crowding < SMALLEST_PAGE and live_blocks_of(&pool.counters) > 0:
        return
    pool.idling.freed_while_crowding = 0
    if budget_room(slow, 0, &room) != OK:       # this also learns whether the card is still that full
        return
    trim_finished(slow, pool.idling.ceiling)
    if pool.counters.reserved_bytes <= pool.idling.ceiling or pool.idling.waited_for > pool.order.finished:
        return
    cdef size_t worth = min(pool.counters.reserved_bytes - pool.idling.ceiling, WORTH_A_WAIT)
    if pool.counters.reserved_bytes >= live_on_card(pool) + worth and trim_foresee(pool).releasable >= worth:
        pool.idling.waited_for = latest_stamp(pool)
        order_await_briefly(slow, pool.idling.waited_for, LONGEST_WAIT)
        trim_finished(slow, pool.idling.ceiling)
