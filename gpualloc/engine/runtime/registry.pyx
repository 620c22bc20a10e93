from gpualloc.engine.state cimport IN_FORKED_CHILD

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil)

cdef pthread_mutex_t mutex          # nothing else is ever locked under it
cdef PoolState* pools = NULL


cdef void lock() noexcept nogil:
    pthread_mutex_lock(&mutex)


cdef void unlock() noexcept nogil:
    pthread_mutex_unlock(&mutex)


cdef void disown_pools() noexcept nogil:
    """A thread that the child does not have may hold a pool's lock, so the child must never take one."""
    global pools
    while pools != NULL:
        pools.flags |= IN_FORKED_CHILD
        pools = pools.next
    unlock()


pthread_mutex_init(&mutex, NULL)
pthread_atfork(lock, unlock, disown_pools)


cdef void registry_add(PoolState* pool) noexcept nogil:
    global pools
    lock()
    pool.holders = 1
    pool.next = pools
    pools = pool
    unlock()


cdef void registry_hold(PoolState* pool, int change) noexcept nogil:
    lock()
    pool.holders += change
    unlock()


cdef bint registry_is_abandoned(PoolState* pool) noexcept nogil:
    lock()
    cdef bint is_abandoned = pool.holders == 0
    unlock()
    return is_abandoned


cdef PoolState** link_to(PoolState* pool) noexcept nogil:
    cdef PoolState** link = &pools
    while link[0] != NULL and link[0] != pool:
        link = &link[0].next
    return link


cdef bint registry_pin(PoolState* pool) noexcept nogil:
    lock()
    cdef bint exists = link_to(pool)[0] != NULL
    if exists:
        pool.pins += 1
    unlock()
    return exists


cdef void registry_unpin(PoolState* pool) noexcept nogil:
    lock()
    pool.pins -= 1
    unlock()


cdef PoolState* registry_next(PoolState* pool) noexcept nogil:
    lock()
    cdef PoolState* following = pools
    if pool != NULL:
        following = pool.next
        pool.pins -= 1
    if following != NULL:
        following.pins += 1
    unlock()
    return following


cdef bint registry_remove(PoolState* pool) noexcept nogil:
    lock()
    cdef bint is_last = pool.pins == 1
    if is_last:
        link_to(pool)[0] = pool.next
    else:
        pool.pins -= 1
    unlock()
    return is_last
