cdef bint follow_other_users(SlowPath* slow, Block* block) noexcept nogil:
    """Drops those that have finished. Returns whether an event will tell of one that has not."""
    cdef Fence* use
    while block.uses != NULL:
        use = block.uses
        lane_follow(slow, use.lane, use.sequence)
        if not work_has_finished(use.lane, use.sequence):
            return timeline_covering(use.lane, use.sequence, True, FOR_CONTEXT) != NULL
        fences_drop(slow.pool, &block.uses)
    return False


cdef void return_to_lane(PoolState* pool, Block* block) noexcept nogil:
    index_remove(block)
    if block.state != FREE or block.lane == NULL or not block.lane.frees_inline:
        heap_insert(pool, block)
    elif block.heap.number == SMALL_HEAP:
        put_cached(pool, block.lane, block)
    else:                           # in a bin, a short rest would let a small block keep a large page
        heap_release(pool, block.lane, block)


cdef bint collect_from(SlowPath* slow, Index* pending) noexcept nogil:
    cdef size_t looks = slow.pool.cutoffs.quick_look
    cdef Block* block = index_first(pending, 0)
    cdef Block* following
    cdef bint is_awaited = False, was_shared
    while block != NULL and looks > 0:
        following = index_following(block)
        was_shared = block.uses != NULL     # or else it has been set aside
        is_awaited |= follow_other_users(slow, block)
        if was_shared and block.uses == NULL:
            return_to_lane(slow.pool, block)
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
