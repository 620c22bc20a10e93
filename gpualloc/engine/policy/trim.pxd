# Giving idle memory back to the device. All of it may release the lock.

from gpualloc.engine.state cimport Heap, PoolState, Visit

cdef int trim_heap(Visit* visit, Heap* heap, size_t keep) noexcept nogil    # only what is listed as ready
cdef int trim_finished(Visit* visit, size_t keep) noexcept nogil
cdef int trim_to(Visit* visit, size_t keep) noexcept nogil      # waits for pending frees if that is not enough
cdef int trim_to_budget(Visit* visit) noexcept nogil            # down to the limit and the headroom
cdef int pool_trim(PoolState* pool, size_t keep, size_t* released) noexcept nogil
cdef void trim_other_pools(Visit* visit) noexcept nogil
