# The fences of a range: its free, and a list of recorded uses. Adding to a list and copying one need reserved nodes.


cdef void fences_add(PoolState* pool, Fence** fences, Lane* lane, uint64_t sequence) noexcept nogil:
    """In a long list a lane may come to stand twice, which costs a node and changes nothing."""
    cdef Fence* fence = fences[0]
    cdef size_t looks = 0
    while fence != NULL and looks < pool.cutoffs.uses:
        if fence.lane == lane and fence.sequence != 0 and sequence != 0:
            fence.sequence = max(fence.sequence, sequence)
            return
        fence = fence.next
        looks += 1
    fence = <Fence*>store_take(&pool.fences)
    fence[0] = Fence(fences[0], lane, sequence)
    fences[0] = fence


cdef size_t fences_count(Fence* fences) noexcept nogil:
    cdef size_t count = 0
    while fences != NULL:
        count += 1
        fences = fences.next
    return count


cdef void fences_copy(PoolState* pool, Fence** target, Fence* source) noexcept nogil:
    while source != NULL:
        target[0] = <Fence*>store_take(&pool.fences)
        target[0][0] = Fence(NULL, source.lane, source.sequence)
        target, source = &target[0].next, source.next


cdef void fences_drop(PoolState* pool, Fence** link) noexcept nogil:
    cdef Fence* dropped = link[0]
    link[0] = dropped.next
    store_give(&pool.fences, dropped)


cdef void range_clear_fences(PoolState* pool, Block* block) noexcept nogil:
    block.lane = NULL
    while block.uses != NULL:
        fences_drop(pool, &block.uses)


cdef void range_prune(PoolState* pool, Block* block) noexcept nogil:
    """Drops the fences that have finished."""
    cdef Fence** link = &block.uses
    while link[0] != NULL:
        if work_has_finished(link[0].lane, link[0].sequence):
            fences_drop(pool, link)
        else:
            link = &link[0].next
    if range_is_let_go(block):
        block.lane = NULL


cdef inline bint range_is_let_go(Block* block) noexcept nogil:
    """Whether its free has finished. A recorded use may not have."""
    return block.lane == NULL or free_has_finished(block.lane, block.freed_at)


cdef bint range_has_news(Block* block) noexcept nogil:
    """Whether pruning would drop anything."""
    cdef Fence* use = block.uses
    while use != NULL and not work_has_finished(use.lane, use.sequence):
        use = use.next
    return use != NULL or range_is_let_go(block) and (block.lane != NULL or block.uses == NULL)


cdef Lane* range_graph_lane(Block* block) noexcept nogil:
    """That of a graph which may still use the range, or NULL."""
    cdef Fence* use = block.uses
    if not range_is_let_go(block) and block.lane.is_graph:
        return block.lane
    while use != NULL and (not use.lane.is_graph or work_has_finished(use.lane, use.sequence)):
        use = use.next
    return use.lane if use != NULL else NULL


cdef Timeline* timeline_covering(Lane* lane, uint64_t sequence, bint is_use, int waits) noexcept nogil:
    """The one with an event for that stamp, among those that `waits` allows; or NULL."""
    cdef PoolState* pool = lane.pool
    if lane.is_graph or waits == FOR_NOTHING:
        return NULL
    if (is_use or not pool.space.reuses_in_order) and sequence <= lane.events.recorded:
        return &lane.events
    return &pool.order.home.events if waits == FOR_CONTEXT and sequence <= pool.order.recorded else NULL


cdef inline bint free_is_obstacle(Block* block, Lane* lane) noexcept nogil:
    return block.lane != lane and not range_is_let_go(block)


cdef inline bint use_is_obstacle(Fence* use, Lane* lane) noexcept nogil:
    return use.lane != lane and not work_has_finished(use.lane, use.sequence)


cdef bint fences_allow(Block* block, Requester requester) noexcept nogil:
    cdef Fence* use = block.uses
    if free_is_obstacle(block, requester.lane):
        if timeline_covering(block.lane, block.freed_at, False, requester.waits) == NULL:
            return False
    while use != NULL:
        if use_is_obstacle(use, requester.lane):
            if timeline_covering(use.lane, use.sequence, True, requester.waits) == NULL:
                return False
        use = use.next
    return True


cdef inline bint range_has_finished(Block* block) noexcept nogil:
    return fences_allow(block, Requester(NULL, FOR_NOTHING))


cdef int fences_await(SlowPath* slow, Lane* waiter, Block* block) noexcept nogil:
    """On the GPU, for a range whose fences allow it."""
    cdef Fence* use = block.uses
    cdef int status = OK
    if free_is_obstacle(block, waiter):
        status = stream_await(slow, waiter, timeline_covering(block.lane, block.freed_at, False, FOR_CONTEXT),
                              block.freed_at)
    while use != NULL and status == OK:
        if use_is_obstacle(use, waiter):
            status = stream_await(slow, waiter, timeline_covering(use.lane, use.sequence, True, FOR_CONTEXT),
                                  use.sequence)
        use = use.next
    return status
