# The streams that a live block is used on, and the fences that they become when it is freed.


cdef inline uint64_t key_for_uses(Block* block) noexcept nogil:
    """While a live block's space is being sent requests, a capture that uses it is one of that space's."""
    return block.lane.space.by_key.key if block.lane.space.ownership.entries > 0 else 0


cdef void use_let_go(Fence* use) noexcept nogil:
    use.lane.uses -= 1
    lane_wake(use.lane)             # so that it can be retired


cdef bint use_is_needless(PoolState* pool, Fence* use) noexcept nogil:
    """A stream that has gone out of reach may get any work until the free, so the whole context stands in for it."""
    cdef Lane* lane = use.lane
    if use.sequence != 0:
        return work_has_finished(lane, use.sequence)
    if lane.is_graph or lane.ended_at != 0:
        if work_has_finished(lane, lane.ended_at or UINT64_MAX):
            return True
    elif not lane_can_be_asked(lane) or <uintptr_t>lane.stream == PER_THREAD_STREAM:   # its thread may end unseen
        use_let_go(use)
        use.lane = &pool.anywhere
        use.lane.uses += 1
    return use.lane.seen_by_tidy == pool.lanes.tidies


cdef void uses_tidy(SlowPath* slow, Block* block) noexcept nogil:
    """Keeps a long-lived block from collecting a use for every stream, thread and graph that the program has had."""
    cdef PoolState* pool = slow.pool
    cdef Fence** link = &block.uses
    lanes_poll(slow, NULL)
    pool.lanes.tidies += 1
    block.uses_until_tidy = pool.cutoffs.uses
    while link[0] != NULL:
        if use_is_needless(pool, link[0]):
            if link[0].sequence == 0:
                use_let_go(link[0])
            fences_drop(pool, link)
        else:
            if link[0].sequence == 0:
                link[0].lane.seen_by_tidy = pool.lanes.tidies
            block.uses_until_tidy += 1
            link = &link[0].next


cdef int uses_add(SlowPath* slow, Block* block, Lane* lane) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Fence* use = block.uses
    cdef size_t looks = 0
    if lane == block.lane:
        return OK
    while use != NULL and looks < pool.cutoffs.uses:
        if use.lane == lane and use.sequence == 0:
            return OK
        use = use.next
        looks += 1
    if not store_reserve(&pool.fences, 1):
        return OUT_OF_HOST_MEMORY
    block.uses_until_tidy = pool.cutoffs.uses if block.uses == NULL else max(block.uses_until_tidy, 1) - 1
    fences_add(pool, &block.uses, lane, 0)
    lane.uses += 1
    if block.uses_until_tidy == 0:
        uses_tidy(slow, block)
    return OK


cdef void uses_seal(SlowPath* slow, Block* block) noexcept nogil:
    """Stamps a block that is being freed. Only events are at stake in the driver's calls, so it cannot fail."""
    cdef PoolState* pool = slow.pool
    cdef Fence* use = block.uses
    while use != NULL:
        if use.sequence == 0:
            use.lane.uses -= 1
            use.sequence = lane_seal(slow, use.lane)
        use = use.next
    block.lane.blocks -= 1
    lane_wake(block.lane)
    if block.lane.is_graph:         # it may have outlived its capture, and been used as any other block
        block.lane.space.loan.last_use = lane_stamp(pool, &pool.anywhere)
        if block.lane.space == &pool.space:     # and its graph too
            block.lane = &pool.anywhere
    block.freed_at = lane_stamp(pool, block.lane) if pool.space.reuses_in_order else lane_seal(slow, block.lane)
