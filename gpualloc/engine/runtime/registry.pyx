cdef pthread_mutex_t registry_mutex          # nothing else is ever locked under it
cdef PoolState* pools = NULL


cdef inline bint pools_compete(PoolState* one, PoolState* other) noexcept nogil:
    if one.kind == PINNED_MEMORY or other.kind == PINNED_MEMORY:
        return one.kind == other.kind and one.context.driver == other.context.driver
    return one.context.driver == other.context.driver and one.context.card == other.context.card


cdef void registry_lock() noexcept nogil:
    pthread_mutex_lock(&registry_mutex)


cdef void registry_unlock() noexcept nogil:
    pthread_mutex_unlock(&registry_mutex)


cdef void disown_pools() noexcept nogil:
    """A thread that the child does not have may hold a pool's registry_lock, so the child must never take one."""
    global pools
    while pools != NULL:
        pools.flags |= IN_FORKED_CHILD
        pools = pools.listing.next
    registry_unlock()


pthread_mutex_init(&registry_mutex, NULL)
pthread_atfork(registry_lock, registry_unlock, disown_pools)


cdef void registry_add(PoolState* pool) noexcept nogil:
    global pools
    registry_lock()
    pool.listing.holders = 1
    pool.listing.next = pools
    pools = pool
    registry_unlock()


cdef void registry_hold(PoolState* pool, int change) noexcept nogil:
    registry_lock()
    pool.listing.holders += change
    registry_unlock()


cdef bint registry_is_abandoned(PoolState* pool) noexcept nogil:
    registry_lock()
    cdef bint is_abandoned = pool.listing.holders == 0
    registry_unlock()
    return is_abandoned


cdef PoolState** link_to(PoolState* pool) noexcept nogil:
    cdef PoolState** link = &pools
    while link[0] != NULL and link[0] != pool:
        link = &link[0].listing.next
    return link


cdef bint registry_visit(PoolState* pool) noexcept nogil:
    registry_lock()
    cdef bint exists = link_to(pool)[0] != NULL
    if exists:
        pool.listing.visitors += 1
    registry_unlock()
    return exists


cdef void registry_leave(PoolState* pool) noexcept nogil:
    registry_lock()
    pool.listing.visitors -= 1
    registry_unlock()


cdef PoolState* registry_next(PoolState* pool) noexcept nogil:
    registry_lock()
    cdef PoolState* following = pools
    if pool != NULL:
        following = pool.listing.next
        pool.listing.visitors -= 1
    if following != NULL:
        following.listing.visitors += 1
    registry_unlock()
    return following


cdef bint registry_remove(PoolState* pool) noexcept nogil:
    """True only if the caller's pin was the last."""
    registry_lock()
    cdef bint is_last = pool.listing.visitors == 1
    if is_last:
        link_to(pool)[0] = pool.listing.next
    else:
        pool.listing.visitors -= 1
    registry_unlock()
    return is_last
