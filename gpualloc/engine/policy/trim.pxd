# Giving idle memory back to the device. All of it may release the lock.

from gpualloc.engine.state cimport Heap, PoolState, SlowPath

cdef struct Idle:                   # what is free, or can be waited for
    size_t releasable               # the bytes that a trim would give back
    size_t longest                  # the longest range that this thread's requests could have

cdef Idle trim_foresee(PoolState* pool) noexcept nogil      # keeps the lock, and changes nothing
cdef int trim_heap(SlowPath* slow, Heap* heap, size_t keep) noexcept nogil    # only what is listed as ready
cdef int trim_finished(SlowPath* slow, size_t keep) noexcept nogil
cdef int trim_to(SlowPath* slow, size_t keep) noexcept nogil      # waits for pending frees if that is not enough
cdef int trim_to_budget(SlowPath* slow) noexcept nogil            # down to the limit and the headroom
cdef int pool_trim(PoolState* pool, size_t keep, size_t* released) noexcept nogil
cdef void trim_other_pools(SlowPath* slow) noexcept nogil
