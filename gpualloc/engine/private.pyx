cdef size_t PATIENCE = 1000     # over a tenth of a second


cdef Space* private_find(PoolState* pool, uint64_t key) noexcept nogil:
    cdef Space* space = <Space*>table_find(&pool.spaces_by_key, key)
    return space if space != NULL and space.owners > 0 else NULL


cdef Space* find_and_lock(PoolState* pool, uint64_t key, int** ticket) noexcept nogil:
    """The lock is held afterwards only if there is such a space."""
    if is_forked(pool) or is_exiting():
        return NULL
    ticket[0] = lock_acquire(&pool.lock)
    cdef Space* space = private_find(pool, key)
    if space == NULL:
        lock_release(ticket[0])
    return space


cdef int private_hold(PoolState* pool, uint64_t key) noexcept nogil:
    if key == 0 or is_forked(pool):
        return INVALID_ARGUMENT if key == 0 else FORKED
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef Space* space = space_with_key(pool, key)
    if space != NULL:
        space.holders += space.owners == 0 and not space.is_draining
        space.owners += 1
        space.release_number = 0
    lock_release(ticket)
    return OK if space != NULL else OUT_OF_HOST_MEMORY


cdef void private_release(PoolState* pool, uint64_t key) noexcept nogil:
    cdef int* ticket
    cdef Space* space = find_and_lock(pool, key, &ticket)
    if space == NULL:
        return
    space.owners -= 1
    if space.owners == 0:
        pool.releases += 1
        space.entries, space.lends, space.patience, space.release_number = 0, False, PATIENCE, pool.releases
        if not space.is_draining:
            space.is_draining = True
            space.next_draining, pool.draining_spaces = pool.draining_spaces, space
        spaces_drain(pool)
    lock_release(ticket)


cdef size_t private_owners(PoolState* pool, uint64_t key) noexcept nogil:
    cdef int* ticket
    cdef Space* space = find_and_lock(pool, key, &ticket)
    if space == NULL:
        return 0
    cdef size_t owners = space.owners
    lock_release(ticket)
    return owners


cdef inline bint is_of(Space* space, Fence* fence) noexcept nogil:
    """A fence that has finished may name a lane that has since passed to this space."""
    return not fence_has_finished(fence) and fence.lane.space == space


cdef Fence* first_fence_of(Space* space, Block* block) noexcept nogil:
    cdef Fence* fence = &block.fence
    while fence != NULL and not is_of(space, fence):
        fence = fence.next
    return fence


cdef void forget_side_streams(PoolState* pool, Space* space, Block* block) noexcept nogil:
    """A graph ends only when all its branches have. So the next may reuse, on its first stream, what several used."""
    cdef Fence* fence = first_fence_of(space, block)
    index_remove(block)
    while fence != NULL and fence.next != NULL:
        if is_of(space, fence.next):
            fences_drop_next(pool, fence)
        else:
            fence = fence.next
    heap_insert(pool, block)


cdef int begin_afresh(SlowPath* slow, Space* space, Lane* lane) noexcept nogil:
    cdef Block* block
    cdef Block* following
    cdef int number
    for number in range(HEAP_COUNT if space.entries == 0 else 0):
        block = index_first(&space.heaps[number].pending, 0)
        while block != NULL:
            following = index_following(block)
            forget_side_streams(slow.pool, space, block)
            block = following
    # The capture to come may free blocks that this stream is still working on, and cannot tell of that work.
    return OK if space_outlast(slow, space, lane) else OUT_OF_HOST_MEMORY


cdef int private_enter(PoolState* pool, uint64_t key, void* stream) noexcept nogil:
    cdef SlowPath slow
    cdef Lane* lane = NULL
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return status
    if status == OK and not may_be_capturing(pool, stream):
        status = lane_resolve(&slow, stream, 0, &lane)
    cdef Space* space = private_find(pool, key)
    if status == OK and space != NULL and lane != NULL:
        status = begin_afresh(&slow, space, lane)
    if status == OK and space != NULL:
        space.entries += 1
    pool_leave(&slow)
    return status


cdef void private_leave(PoolState* pool, uint64_t key) noexcept nogil:
    cdef int* ticket
    cdef Space* space = find_and_lock(pool, key, &ticket)
    if space != NULL:
        space.entries -= space.entries > 0
        lock_release(ticket)


cdef Block* walk_to(Block* block, uintptr_t address) noexcept nogil:
    """NULL if the address is not in the rest of that block's region."""
    while block.state != EDGE and block.address + block.size <= address:
        block = block.after
    return block if block.state != EDGE and block.address <= address else NULL


cdef Block* block_containing(PoolState* pool, uintptr_t address, BlockHandle* below) noexcept nogil:
    cdef Block* block = walk_to(block_of(below), address) if below != NULL and is_held_by(below, pool) else NULL
    cdef Heap* heap = first_heap(pool)
    cdef Region* region
    while block == NULL and heap != NULL:
        region = heap.regions
        while region != NULL and not region.base <= address < region.base + region.size:
            region = region.next
        block = walk_to(region.edge.after, address) if region != NULL else NULL
        heap = next_heap(heap)
    return block


cdef int carve_free_range(PoolState* pool, Space* space, Block* first, uintptr_t address, size_t size,
                          Block** found) noexcept nogil:
    """The block keeps the fences that are not the space's own: a stream that was recorded may still be reading it."""
    cdef Fence others = Fence(NULL, NULL, 0)
    cdef Fence* fence
    cdef Block* block = first
    cdef size_t fences = 0
    cdef uintptr_t reached = address
    while reached < address + size:
        if block.state != FREE and block.state != STRANDED or first_fence_of(space, block) == NULL:
            return INVALID_ARGUMENT
        fences += fences_count(&block.fence)
        reached, block = block.address + block.size, block.after
    if not heap_reserve_splits(pool, 2, 3 * fences):
        return OUT_OF_HOST_MEMORY
    cdef Block* last = first
    while last != block:
        fence = &last.fence
        while fence != NULL:
            if not fence_has_finished(fence) and fence.lane.space != space:
                fences_add(pool, &others, fence.lane, fence.sequence)
            fence = fence.next
        last = last.after
    found[0] = run_carve(pool, first, address, size)
    if others.lane != NULL:
        found[0].fence.next = <Fence*>store_take(&pool.fences)
        found[0].fence.next[0] = others
    return OK


cdef void hand_out_counted(PoolState* pool, Block* block, Lane* lane, size_t nbytes, BlockHandle* out) noexcept nogil:
    block_hand_out(block, lane, nbytes, out)
    count_allocation(pool, block, NULL)
    count_in_space(block.heap.space, block, 1)


cdef int claim_range(SlowPath* slow, Space* space, Lane* lane, uintptr_t address, size_t nbytes, BlockHandle* below,
               BlockHandle* out) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Block* block = block_containing(pool, address, below)
    cdef size_t size = rounded(pool, nbytes)
    if space == NULL or block == NULL or not is_sane_size(nbytes) or address % ALIGNMENT != 0:
        return INVALID_ARGUMENT
    if pool.space.backing == EXACT:
        if block.address != address or block.size < nbytes:
            return INVALID_ARGUMENT
        size = block.size           # debug mode has made it longer
    if not lane.is_graph:
        lane = lane_in_space(space, lane)
    if lane == NULL or lane_equip_for(lane, block.heap.space) == NULL:
        return OUT_OF_HOST_MEMORY
    cdef int status = carve_free_range(pool, space, block, address, size, &block)
    if status == OK:
        hand_out_counted(pool, block, lane, nbytes, out)
    return status


cdef int private_claim(PoolState* pool, uint64_t key, uintptr_t address, size_t nbytes, void* stream,
                       BlockHandle* below, BlockHandle* out) noexcept nogil:
    cdef SlowPath slow
    cdef Lane* lane = NULL
    cdef int status = slow_path_begin(&slow, pool)
    handle_clear(out)
    if status == FORKED:
        return status
    while pool.is_in_transit:
        slow_path_nap(&slow)
    status = status or lane_resolve(&slow, stream, key, &lane)
    status = status or claim_range(&slow, private_find(pool, key), lane, address, nbytes, below, out)
    pool_leave(&slow)
    return status


cdef void private_set_lending(PoolState* pool, uint64_t key, bint lends) noexcept nogil:
    cdef int* ticket
    cdef Space* space = find_and_lock(pool, key, &ticket)
    if space != NULL:
        space.lends = lends
        lock_release(ticket)


cdef uint64_t private_borrow(PoolState* pool, size_t nbytes, void* stream, BlockHandle* out) noexcept nogil:
    cdef SlowPath slow
    cdef Lane* ordinary = NULL
    cdef Lane* lane = NULL
    cdef Block* block = NULL
    cdef uint64_t key = 0
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return 0
    cdef bint may_borrow = status == OK and is_sane_size(nbytes) and not may_be_capturing(pool, stream)
    cdef Space* space = pool.space.next if may_borrow and lane_resolve(&slow, stream, 0, &ordinary) == OK else NULL
    if space != NULL:
        ordinary.pins += 1          # or looking at a space's pending ranges could retire it
    while space != NULL and block == NULL:
        lane = lane_in_space(space, ordinary) if space.lends and space.lender != NULL else NULL
        block = take_borrowed(&slow, space.lender, lane, rounded(pool, nbytes)) if lane != NULL else NULL
        key = space.by_key.key if block != NULL else 0
        space = space.next
    if ordinary != NULL:
        ordinary.pins -= 1
    if block != NULL:
        hand_out_counted(pool, block, lane, nbytes, out)
    pool_leave(&slow)
    return key
