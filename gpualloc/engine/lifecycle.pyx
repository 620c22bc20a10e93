cdef extern from "<unistd.h>" nogil:
    long sysconf(int name)
    enum:
        _SC_PAGESIZE
        _SC_PHYS_PAGES


cdef size_t capacity_of(const Context* context, MemoryKind kind) noexcept nogil:
    if kind == DEVICE_MEMORY:
        return context.total_bytes
    cdef size_t host_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)
    return host_bytes + context.total_bytes if kind == MANAGED_MEMORY else host_bytes


cdef PoolState* pool_create(const Context* context, MemoryKind kind, BackingKind backing,
                            SiteFinder find_site) noexcept nogil:
    pools_reap()
    cdef PoolState* pool = <PoolState*>calloc(1, sizeof(PoolState))
    if pool == NULL:
        return NULL
    pool.kind = kind
    pool.backing = &PAGES if backing == PAGED else &SLABS
    space_init(&pool.space, pool, backing == EXACT)
    pool.context = context[0]
    if not lanes_init(pool):
        free(pool)
        return NULL
    pool.find_site = find_site
    pool.flags = 0 if backing == PAGED else WATCH_CONTEXT
    pool.budget.available = pool.budget.capacity = capacity_of(context, kind)
    pool.budget.limit = pool.idling.limit = pool.idling.ceiling = SIZE_MAX
    pool.idling.spares_end_of_card = True
    pool.paging.slack = -1
    heaps_divide(pool)
    pool.cutoffs = usual_cutoffs()
    pool.blocks.node_size = round_up(sizeof(Block), 1 << NODE_ALIGNMENT_BITS)
    pool.fences.node_size = sizeof(Fence)
    table_init(&pool.lanes.by_stream)
    table_init(&pool.graphs.captures_by_id)
    table_init(&pool.graphs.spaces_by_key)
    table_init(&pool.host.by_size)
    table_init(&pool.host.by_handle)
    table_init(&pool.tags)
    table_init(&pool.exports.by_address)
    table_init(&pool.exports.by_key)
    table_init(&pool.exports.serials)
    lock_init(&pool.lock)
    pthread_mutex_init(&pool.chores.mapping_turn, NULL)
    context.driver.retain(context)
    registry_add(pool)
    return pool


cdef bint is_spent(PoolState* pool) noexcept nogil:
    cdef size_t released
    pool_trim(pool, 0, &released)
    pool_release_host_pages(pool)
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef bint is_empty = first_block(pool) == NULL and pool.space.loan.next == NULL and pool.chores.strays == NULL
    lock_release(ticket)
    return is_empty


cdef void pool_destroy(PoolState* pool) noexcept nogil:
    cdef Context* context = &pool.context
    cdef SlowPath slow
    slow_path_begin(&slow, pool)
    lanes_destroy(&slow)
    order_destroy(&slow)
    if pool.debug.stream != NULL and slow.can_call:
        slow_path_unlock(&slow)     # the other pools hear of it
        context.driver.stream_destroy(context, pool.debug.stream)
        slow_path_relock(&slow)
    slow_path_end(&slow)
    context.driver.release(context)
    store_destroy(&pool.blocks)
    store_destroy(&pool.fences)
    table_destroy(&pool.lanes.by_stream)
    table_destroy(&pool.graphs.captures_by_id)
    table_destroy(&pool.graphs.spaces_by_key)
    table_destroy(&pool.host.by_size)
    table_destroy(&pool.host.by_handle)
    table_destroy(&pool.exports.by_address)
    table_destroy(&pool.exports.by_key)
    table_destroy(&pool.exports.serials)
    spaces_destroy(pool)
    free(pool)


cdef void pools_reap() noexcept nogil:
    cdef PoolState* pool = registry_next(NULL)
    cdef PoolState* candidate
    while pool != NULL:
        if not (registry_is_abandoned(pool) and is_spent(pool) and registry_visit(pool)):
            pool = registry_next(pool)
            continue
        candidate, pool = pool, registry_next(pool)
        if registry_remove(candidate):
            pool_destroy(candidate)


cdef void pool_release(PoolState* pool) noexcept nogil:
    if not is_forked(pool) and not is_exiting():
        registry_hold(pool, -1)
        pools_reap()
