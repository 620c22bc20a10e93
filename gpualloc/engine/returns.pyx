cdef bint follow_other_users(SlowPath* slow, Block* block) noexcept nogil:
    """Drops those that have finished. Returns whether an event will tell of one that has not."""
    cdef Fence* use
    while block.fence.next != NULL:
        use = block.fence.next
        if use.sequence > use.lane.recorded:
            lane_publish(slow, use.lane)
        lane_poll(slow, use.lane)
        if not fence_has_finished(use):
            return use.sequence <= use.lane.recorded
        fences_drop_next(slow.pool, &block.fence)
    return False


cdef void give_back(PoolState* pool, Block* block) noexcept nogil:
    index_remove(block)
    if block.heap.number == SMALL_HEAP:
        put_cached(pool, block.fence.lane, block)
    else:                           # in a bin, a short rest would let a small block pin a large page
        heap_release(pool, block.fence.lane, block)


cdef bint collect_from(SlowPath* slow, Index* pending) noexcept nogil:
    cdef size_t looks = slow.pool.cutoffs.quick_look
    cdef Block* block = index_first(pending, 0)
    cdef Block* following
    cdef bint is_awaited = False, was_shared
    while block != NULL and looks > 0:
        following = index_following(block)
        was_shared = block.fence.next != NULL       # a range with one user is here because it has been set aside
        is_awaited |= follow_other_users(slow, block)
        if was_shared and block.state == FREE and block.fence.next == NULL and block.fence.lane.cache != NULL:
            give_back(slow.pool, block)
        else:
            looks -= 1
        block = following
    return is_awaited


cdef bint pool_collect_returns(PoolState* pool) noexcept nogil:
    cdef SlowPath slow
    cdef bint is_awaited = False
    cdef int number
    if is_exiting() or slow_path_begin(&slow, pool) == FORKED:
        return False
    for number in range(HEAP_COUNT if slow.can_call else 0):
        is_awaited |= collect_from(&slow, &pool.space.heaps[number].pending)
    slow_path_end(&slow)
    return is_awaited
