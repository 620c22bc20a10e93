# Watching a pool grow, at a cost that a hit can bear.

from gpualloc.engine.api cimport PoolState, pool_trim

cdef extern from * nogil:
    """
    __attribute__((no_sanitize("thread"))) static inline size_t ga_glimpse(const size_t* counter) {
        return *(const volatile size_t*)counter;
    }
    """
    size_t glimpse "ga_glimpse"(const size_t* counter)      # without its lock: a change missed now is seen next time


cdef inline size_t reserved_by(PoolState* pool) noexcept nogil:
    return glimpse(&pool.counters.reserved_bytes)


cdef inline void keep_cache_within(PoolState* pool, size_t cap, size_t own_bytes, size_t least) noexcept nogil:
    """A cap is there to leave the card to others, so what is cached for its library must fit under it too."""
    cdef size_t live = glimpse(&pool.counters.live_bytes), released
    cdef size_t keep = max(least, cap + live - min(own_bytes, live))
    if reserved_by(pool) > keep:
        pool_trim(pool, keep, &released)
