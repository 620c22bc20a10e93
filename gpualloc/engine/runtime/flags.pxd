# A pool's flags, which send a call off the fast path.


cdef inline bint has_flag(PoolState* pool, int flags) noexcept nogil:
    return atomic_load(&pool.flags) & flags != 0


cdef inline bint is_forked(PoolState* pool) noexcept nogil:
    return has_flag(pool, IN_FORKED_CHILD)


cdef inline void set_flag(PoolState* pool, int flag, bint is_on) noexcept nogil:
    """Under the lock."""
    atomic_store(&pool.flags, pool.flags | flag if is_on else pool.flags & ~flag)
