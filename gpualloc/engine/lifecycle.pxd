# Making and ending pools. Each call takes the lock itself, and may block.

ctypedef const char* (*SiteFinder)() noexcept nogil

cdef PoolState* pool_create(const Context* context, MemoryKind kind, BackingKind backing,
                            SiteFinder find_site) noexcept nogil
# Drops a hold. A pool that nobody holds ends once no graph or pending work needs its memory, now or at a later reap.
cdef void pool_release(PoolState* pool) noexcept nogil
cdef void pools_reap() noexcept nogil
