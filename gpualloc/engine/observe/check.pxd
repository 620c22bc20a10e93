# Walks every structure of a pool, and names the first invariant that is broken.

cdef int pool_check(PoolState* pool) noexcept nogil     # walks every invariant; CORRUPTED leaves a fault to take
cdef bint pool_take_fault(PoolState* pool, char* text) noexcept nogil       # `text` holds FAULT_BYTES
