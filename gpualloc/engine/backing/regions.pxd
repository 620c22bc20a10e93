# The paged backing's addresses: reservations, the holes in them, and ranges that wait to be unmapped.

from libc.stdint cimport uint64_t, uintptr_t

from gpualloc.engine.state cimport Block, Heap, PoolState, SlowPath




cdef size_t regions_page_size(PoolState* pool, Heap* heap) noexcept nogil
cdef int regions_add(SlowPath* slow, Heap* heap, size_t size) noexcept nogil      # lists a hole of at least `size`
cdef int regions_drop_unused(SlowPath* slow, Heap* heap) noexcept nogil
cdef uint64_t* regions_page(Heap* heap, uintptr_t address) noexcept nogil       # where its handle is kept
cdef Block* regions_carve(PoolState* pool, Block* block, uintptr_t address, size_t size) noexcept nogil
cdef void regions_retire(Heap* heap, Block* block) noexcept nogil
cdef int regions_unmap_retired(SlowPath* slow, Heap* heap) noexcept nogil
cdef int regions_grant_peer(SlowPath* slow, Heap* heap, int ordinal) noexcept nogil


cdef inline size_t round_up(size_t size, size_t power_of_two) noexcept nogil:
    return (size + power_of_two - 1) & ~(power_of_two - 1)


cdef inline size_t whole_page_bytes(uintptr_t address, size_t size, size_t page_size) noexcept nogil:
    cdef uintptr_t start = round_up(address, page_size), end = (address + size) & ~(page_size - 1)
    return end - start if end > start else 0
