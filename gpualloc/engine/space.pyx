# A space is memory that shares a fate. It has heaps, a cache for each lane that uses it, a backing and rules.
#
# The default space is part of the pool, and has the backing that the pool was made with. A tag's has that backing
# too, with addresses and pages of its own. A graph's space has none, or every graph would take at least one page: it
# borrows ranges of one of those. While it is open, no other request sees them, so they are neither handed out, moved
# nor released.


cdef void space_init(Space* space, PoolState* pool, Backing backing) noexcept nogil:
    """It starts zeroed."""
    cdef int number
    space.pool = pool
    space.backing = backing
    space.reuses_in_order = pool.kind == DEVICE_MEMORY
    space.rounding = 0 if backing == EXACT else ALIGNMENT - 1
    space.bin_limit = SMALL_LIMIT if space.reuses_in_order and (backing == PAGED or backing == SLAB) else 0
    table_init(&space.free_by_size)
    for number in range(HEAP_COUNT):
        space.heaps[number].number = number
        space.heaps[number].space = space


cdef Space* space_open(PoolState* pool) noexcept nogil:
    """One that borrows; NULL without host memory."""
    cdef Space* space = <Space*>calloc(1, sizeof(Space))
    if space == NULL:
        return NULL
    space_init(space, pool, BORROWED)
    space.previous = &pool.space
    space.next = pool.space.next
    pool.space.next = space
    if space.next != NULL:
        space.next.previous = space
    return space


cdef Space* space_open_backed(PoolState* pool, const char* name) noexcept nogil:
    """It lasts as long as the pool."""
    cdef Space* space = <Space*>calloc(1, sizeof(Space))
    cdef char* own_name = strdup(name)
    if space == NULL or own_name == NULL:
        free(space)
        free(own_name)
        return NULL
    space_init(space, pool, pool.space.backing)
    space.name = own_name
    space.next_backed = pool.space.next_backed
    space.number = 1 if space.next_backed == NULL else space.next_backed.number + 1
    pool.space.next_backed = space
    set_flag(pool, HAS_SPACES, True)
    return space


cdef void return_ranges_of(PoolState* pool, Space* space, Index* index) noexcept nogil:
    """Each takes on the space's latest use outside its graphs."""
    cdef Block* block
    while index.summary != 0:
        block = index_first(index, 0)
        index_remove(block)
        if space.last_use > pool.order.finished and (range_is_let_go(block) or not block.lane.is_graph):
            block.freed_at = max(space.last_use, 0 if range_is_let_go(block) else block.freed_at)
            block.lane = &pool.anywhere
            pool.anywhere.stamped = max(pool.anywhere.stamped, block.freed_at)
        heap_insert(pool, block)


cdef void space_return_ranges(PoolState* pool, Space* space) noexcept nogil:
    """Once nothing can use them any more. Every lane finishes before any range is listed anew, or a range could be lent
    to this space again."""
    cdef Lane* lane = space.lanes
    cdef size_t position
    cdef int number
    while lane != NULL:
        timeline_finish(pool, &lane.events, UINT64_MAX)
        lane = lane.next
    for number in range(HEAP_COUNT):
        return_ranges_of(pool, space, &space.heaps[number].pending)
        lane = space.lanes
        while lane != NULL:
            for position in range(lane.other_count + 1):
                if cache_numbered(lane, position) != NULL:
                    return_ranges_of(pool, space, &cache_numbered(lane, position).indexes[number])
            lane = lane.next


cdef void space_vacate(PoolState* pool, Space* space) noexcept nogil:
    """Takes its lanes and key too; it stays open. Live blocks may still name its lanes, so those pass to the default
    space, which retires them in time."""
    cdef Lane* lane
    space_return_ranges(pool, space)
    while space.lanes != NULL:
        lane = space.lanes
        space.lanes = lane.next
        if lane.keepers == 0:
            lane_unequip(lane)
        lane.is_awake = False
        lane.space = &pool.space
        lane_wake(lane)
    table_remove(&pool.spaces_by_key, &space.by_key)
    space.lane_count = space.by_key.key = 0
    space.is_released = False


cdef void space_close(PoolState* pool, Space* space) noexcept nogil:
    space_vacate(pool, space)
    space.previous.next = space.next
    if space.next != NULL:
        space.next.previous = space.previous
    free(space)


cdef void spaces_destroy(PoolState* pool) noexcept nogil:
    """With the pool, which has no memory left."""
    cdef Space* space
    table_destroy(&pool.space.free_by_size)
    while pool.space.next_backed != NULL:
        space = pool.space.next_backed
        pool.space.next_backed = space.next_backed
        table_destroy(&space.free_by_size)
        free(space.name)
        free(space)
