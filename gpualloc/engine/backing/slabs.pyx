# The slab and exact backings' memory: whole driver allocations, each a region of its own.

cdef size_t SLAB_STEP = 2 * MIB         # the driver maps in such steps anyway
cdef size_t LEAST_CACHE = 64 * MIB      # idle slabs are let grow to this, or to the demand


cdef inline bint is_whole_slab(Block* block) noexcept nogil:
    return block.before == block.after


cdef size_t slab_size(SlowPath* slow, size_t size) noexcept nogil:
    return size if slow.pool.space.is_exact else round_up(size, SLAB_STEP)


cdef const char* allocating_call(PoolState* pool) noexcept nogil:
    if pool.kind == DEVICE_MEMORY:
        return "cuMemAlloc"
    return <const char*>"cuMemHostAlloc" if pool.kind == PINNED_MEMORY else <const char*>"cuMemAllocManaged"


cdef int slabs_add(SlowPath* slow, Heap* heap, size_t size, Block** first) noexcept nogil:
    """Lists it as ready."""
    cdef PoolState* pool = slow.pool
    cdef Context* context = &pool.context
    if pool.counters.reserved_bytes + slab_size(slow, size) <= pool.budget.limit:
        size = slab_size(slow, size)
    cdef int status = budget_allows(slow, size, 0)
    if status != OK:
        return status
    cdef Region* region = <Region*>calloc(1, sizeof(Region))
    if region == NULL or not store_reserve(&pool.blocks, 1):
        free(region)
        return OUT_OF_HOST_MEMORY
    cdef void* node = store_take(&pool.blocks)      # kept from the other threads, so that nothing can fail afterwards
    budget_reserve(pool, heap, size)
    flight_begin(slow)
    status = host_allows_growth(slow, size) or memory_status(
        context.driver.allocate(context, pool.kind, size, &region.base), allocating_call(pool)
    )
    flight_end(slow)
    store_give(&pool.blocks, node)
    if status != OK:
        budget_release(pool, heap, size)
        slow.device_is_short |= status == OUT_OF_MEMORY
        free(region)
        return status
    region.edge.address = region.base
    region.edge.size = region.size = size
    first[0] = heap_add_region(pool, heap, region)
    heap_insert(pool, first[0])
    count_peak_reserved(heap)
    return OK


cdef int free_slab(SlowPath* slow, Block* block) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef int status = OK
    # A lost context took its allocations along, and their addresses may be someone else's by now.
    if not has_flag(pool, LOST_CONTEXT):
        flight_begin(slow)
        status = driver_status(pool.context.driver.free(&pool.context, pool.kind, block.address), "cuMemFree")
        flight_end(slow)
    pool.chores.releasing_bytes -= block.size
    if status == OK:
        budget_release(pool, block.heap, block.size)
        heap_remove_region(pool, <Region*>block.before)
    else:
        heap_insert(pool, block)
    return status


cdef int slabs_release(SlowPath* slow, Heap* heap, size_t keep) noexcept nogil:
    """Releases the lock meanwhile. The driver waits for the device."""
    cdef PoolState* pool = slow.pool
    cdef Block* block = index_first(&heap.ready, 0)
    cdef Block* following
    while block != NULL and reserved_after_chores(pool) > keep:
        following = index_following(block)
        if is_whole_slab(block):
            index_remove(block)
            pool.chores.releasing_bytes += block.size
            chores_add(pool, block, RELEASING, False)
        block = following
    return chores_do(slow)


cdef int slabs_grow(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester, size_t most,
                    Block** first) noexcept nogil:
    return slabs_add(slow, heap, size, first) if slab_size(slow, size) <= most else OUT_OF_MEMORY


cdef int slabs_assemble(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester,
                        Block** first) noexcept nogil:
    """Slabs that fit nothing would pile up. Freeing one waits for the device, so it is done when that has no work."""
    cdef PoolState* pool = slow.pool
    cdef size_t keep = surplus(pool.paging.demand, size) + max(pool.paging.demand, LEAST_CACHE)
    if not pool.space.is_exact and pool.counters.reserved_bytes > keep and order_is_idle(slow):
        lanes_gather(slow, NULL)
        slabs_release(slow, heap, keep)
    return slabs_add(slow, heap, size, first)


cdef size_t whole_slab_bytes(PoolState* pool, Block* block) noexcept nogil:
    return block.size if is_whole_slab(block) else 0


cdef size_t slabs_growth_step(PoolState* pool) noexcept nogil:
    return SLAB_STEP if pool.kind != PINNED_MEMORY else pool.space.rounding + 1


cdef size_t slabs_probe(SlowPath* slow, size_t nbytes) noexcept nogil:
    """The allocation itself will find out, with one call."""
    return SIZE_MAX


cdef Backing SLABS
SLABS.grow, SLABS.assemble, SLABS.probe = slabs_grow, slabs_assemble, slabs_probe
SLABS.trim, SLABS.give_back = slabs_release, free_slab
SLABS.releasable_bytes, SLABS.growth_step = whole_slab_bytes, slabs_growth_step
