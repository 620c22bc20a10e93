# The slab and exact backings' memory: whole driver allocations, each a region of its own.

cdef enum:
    SLAB_STEP = 2097152             # the driver maps in such steps anyway


cdef inline bint is_whole_slab(Block* block) noexcept nogil:
    return block.before == block.after


cdef size_t slab_size(SlowPath* slow, size_t size) noexcept nogil:
    return size if slow.pool.space.backing == EXACT else round_up(size, SLAB_STEP)


cdef const char* allocating_call(PoolState* pool) noexcept nogil:
    if pool.kind == DEVICE_MEMORY:
        return "cuMemAlloc"
    return <const char*>"cuMemHostAlloc" if pool.kind == PINNED_MEMORY else <const char*>"cuMemAllocManaged"


cdef int slabs_grow(SlowPath* slow, Heap* heap, size_t size, Block** first) noexcept nogil:
    """Lists it as ready."""
    cdef PoolState* pool = slow.pool
    cdef Context* context = &pool.context
    if pool.counters.reserved_bytes + slab_size(slow, size) <= pool.limit:
        size = slab_size(slow, size)
    cdef int status = budget_allows(slow, size, 0)
    if status != OK:
        return status
    cdef Region* region = <Region*>calloc(1, sizeof(Region))
    status = OUT_OF_HOST_MEMORY
    if region != NULL and heap_reserve_splits(pool, 2, 0):
        status = memory_status(context.driver.allocate(context, pool.kind, size, &region.base), allocating_call(pool))
    if status != OK:
        slow.device_is_short |= status == OUT_OF_MEMORY
        free(region)
        return status
    region.edge.address = region.base
    region.edge.size = region.size = size
    first[0] = heap_add_region(pool, heap, region)
    heap_insert(pool, first[0])
    budget_reserve(pool, heap, size)
    return OK


cdef Block* detach_idle_slabs(PoolState* pool, Heap* heap, size_t keep) noexcept nogil:
    cdef size_t left = pool.counters.reserved_bytes
    cdef Block* block = index_first(&heap.ready, 0)
    cdef Block* following
    cdef Block* detached = NULL
    while block != NULL and left > keep:
        following = index_following(block)
        if is_whole_slab(block):
            index_remove(block)
            block.state = RETIRING
            block.next = detached
            detached = block
            left -= block.size
        block = following
    return detached


cdef int slabs_release(SlowPath* slow, Heap* heap, size_t keep) noexcept nogil:
    """Releases the lock meanwhile."""
    cdef PoolState* pool = slow.pool
    cdef Context* context = &pool.context
    cdef Block* detached = detach_idle_slabs(pool, heap, keep)
    cdef Block* block
    cdef int status = OK
    pool.releasing += 1
    while detached != NULL:
        block, detached = detached, detached.next
        # A lost context took its allocations along, and their addresses may be someone else's by now.
        if status == OK and not has_flag(pool, LOST_CONTEXT):
            slow_path_unlock(slow)
            status = driver_status(context.driver.free(context, pool.kind, block.address), "cuMemFree")
            slow_path_relock(slow)
        if status == OK:
            budget_release(pool, heap, block.size)
            heap_remove_region(pool, <Region*>block.before)
        else:
            heap_insert(pool, block)
    pool.releasing -= 1
    return status
