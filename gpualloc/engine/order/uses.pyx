# The streams that a live block is used on, and the fences that they become when it is freed.


cdef inline uint64_t key_for_uses(Block* block) noexcept nogil:
    """While a live block's space is being sent requests, a capture that uses or frees it is one of that space's."""
    return block.fence.lane.space.by_key.key if block.fence.lane.space.entries > 0 else 0


cdef bint is_needless(PoolState* pool, Fence* use) noexcept nogil:
    if use.sequence != 0:
        return fence_has_finished(use)
    return use.lane.seen_by_tidy == pool.tidies or use.lane.finished == UINT64_MAX      # twice, or a graph that is gone


cdef void let_go(Lane* lane) noexcept nogil:
    lane.uses -= 1
    lane_wake(lane)                 # so that it can be retired


cdef void uses_tidy(SlowPath* slow, Block* block) noexcept nogil:
    """Keeps a long-lived block from collecting a use for every stream, thread and graph that the program has had."""
    cdef PoolState* pool = slow.pool
    cdef Fence* kept = &block.fence
    cdef Fence* use
    lanes_poll(slow, NULL)
    pool.tidies += 1
    block.uses_until_tidy = pool.cutoffs.uses
    while kept.next != NULL:
        use = kept.next
        if use.sequence == 0 and <uintptr_t>use.lane.stream == PER_THREAD_STREAM and not use.lane.is_graph:
            let_go(use.lane)        # its thread may have ended unseen. The legacy stream is ordered after it
            use.lane = &pool.legacy
            use.lane.uses += 1
        if is_needless(pool, use):
            if use.sequence == 0:
                let_go(use.lane)
            fences_drop_next(pool, kept)
        else:
            if use.sequence == 0:
                use.lane.seen_by_tidy = pool.tidies
            block.uses_until_tidy += 1
            kept = use


cdef int uses_add(SlowPath* slow, Block* block, Lane* lane) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Fence* use = block.fence.next
    cdef size_t looks = 0
    if lane == block.fence.lane:
        return OK
    while use != NULL and looks < pool.cutoffs.uses:
        if use.lane == lane and use.sequence == 0:
            return OK
        use = use.next
        looks += 1
    if not store_reserve(&pool.fences, 1):
        return OUT_OF_HOST_MEMORY
    block.uses_until_tidy = pool.cutoffs.uses if block.fence.next == NULL else max(block.uses_until_tidy, 1) - 1
    fences_add(pool, &block.fence, lane, 0)
    lane.uses += 1
    if block.uses_until_tidy == 0:
        uses_tidy(slow, block)
    return OK


cdef void seal_use(SlowPath* slow, Fence* use) noexcept nogil:
    use.lane.uses -= 1
    use.lane = lane_seal(slow, use.lane, &use.sequence)


cdef void uses_end(SlowPath* slow, Block* block, Lane* lane) noexcept nogil:
    """Its stream will get no more work."""
    cdef Fence* use = block.fence.next
    while use != NULL:
        if use.lane == lane and use.sequence == 0:
            seal_use(slow, use)
        use = use.next


cdef bint space_outlast(SlowPath* slow, Space* space, Lane* lane) noexcept nogil:
    """A private space stays open until the work now queued on `lane` has ended. False without host memory."""
    cdef uint64_t sequence
    fences_prune(slow.pool, &space.eager_work)
    if not store_reserve(&slow.pool.fences, 1):
        return False
    lane = lane_seal(slow, lane, &sequence)
    fences_add(slow.pool, &space.eager_work, lane, sequence)
    return True


cdef void add_ordinary_use(SlowPath* slow, Block* block, Lane* lane) noexcept nogil:
    """A private space reuses its ranges in stream order, so there the use holds up only its closing."""
    cdef Space* space = block.fence.lane.space
    if space.owners == 0 or lane.is_graph or not space_outlast(slow, space, lane):
        uses_add(slow, block, lane)


cdef void add_uses_since_capture(SlowPath* slow, Block* block) noexcept nogil:
    """A block that outlives its capture may since have been used as an ordinary one of its stream."""
    cdef Lane* born = block.fence.lane
    cdef Lane* lane = NULL
    if slow.can_call and lane_resolve(slow, born.stream, key_for_uses(block), &lane) == OK:
        add_ordinary_use(slow, block, lane)
    if lane == born:
        return
    add_ordinary_use(slow, block, &slow.pool.legacy)    # graphs are mostly launched, and their results read, on it
    if slow.can_call and (lane == NULL or lane.is_graph):
        lane = lane_before_capture(slow.pool, born.stream)
        if lane != NULL:
            uses_add(slow, block, lane)


cdef void uses_seal(SlowPath* slow, Block* block) noexcept nogil:
    """Lists the fences anew, since two uses may end on one lane."""
    if block.fence.lane.is_graph:
        add_uses_since_capture(slow, block)
    cdef Fence* node = block.fence.next
    cdef Fence fence
    block.fence.next = NULL
    block.fence.lane.blocks -= 1
    block.fence.lane = lane_seal(slow, block.fence.lane, &block.fence.sequence)
    while node != NULL:
        fence = node[0]
        store_give(&slow.pool.fences, node)
        if fence.sequence == 0:
            seal_use(slow, &fence)
        fences_add(slow.pool, &block.fence, fence.lane, fence.sequence)
        node = fence.next
