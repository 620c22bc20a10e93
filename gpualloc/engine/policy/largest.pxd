# The largest request that a pool can promise to serve now.

from gpualloc.engine.state cimport PoolState

cdef int pool_largest_allocatable(PoolState* pool, size_t* largest) noexcept nogil     # takes the lock itself
