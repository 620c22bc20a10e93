# The paged backing's addresses: reservations, the holes in them, and which page is mapped where.

from libc.stdint cimport uint64_t, uintptr_t

from gpualloc.engine.state cimport Block, Heap, PoolState, SlowPath

cdef struct Page:                   # one handle of the driver's, which is mapped, moved and released only as a whole
    uint64_t handle
    uintptr_t address
    size_t size

cdef int regions_add(SlowPath* slow, Heap* heap, size_t size) noexcept nogil    # lists a hole of at least `size`
cdef int regions_drop_unused(SlowPath* slow, Heap* heap) noexcept nogil
cdef Page page_at(PoolState* pool, Heap* heap, uintptr_t address) noexcept nogil    # one must be mapped there
cdef void regions_note_page(PoolState* pool, Heap* heap, Page page) noexcept nogil
cdef void regions_retire(Block* block) noexcept nogil
cdef int regions_unmap_retired(SlowPath* slow) noexcept nogil
cdef int regions_grant_peer(SlowPath* slow, Heap* heap, int ordinal) noexcept nogil


cdef inline size_t round_up(size_t size, size_t power_of_two) noexcept nogil:
    return (size + power_of_two - 1) & ~(power_of_two - 1)
