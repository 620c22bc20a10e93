# The largest request that a pool can promise to serve now.
# What a pool can promise to give. The promise must hold, so every doubt is settled towards less.

cdef int pool_largest_allocatable(PoolState* pool, size_t* largest) noexcept nogil     # takes the lock itself
