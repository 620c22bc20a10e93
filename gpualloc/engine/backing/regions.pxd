# The paged backing's addresses: reservations, and the holes in them.

from gpualloc.engine.heap.granules cimport Page
from gpualloc.engine.state cimport Block, Heap, PoolState, SlowPath

cdef int regions_add(SlowPath* slow, Heap* heap, size_t size) noexcept nogil    # lists a hole of at least `size`
cdef int regions_drop_unused(SlowPath* slow, Heap* heap) noexcept nogil
cdef void regions_list_hole(PoolState* pool, Block* block) noexcept nogil       # an unlisted range with no page
cdef void regions_retire(Block* block) noexcept nogil
cdef int regions_unmap_retired(SlowPath* slow) noexcept nogil
cdef size_t regions_list_pages(PoolState* pool, Heap* heap, Page* pages) noexcept nogil     # with NULL, only counts
cdef int regions_grant_peer(SlowPath* slow, Heap* heap, int ordinal) noexcept nogil


cdef inline size_t round_up(size_t size, size_t power_of_two) noexcept nogil:
    return (size + power_of_two - 1) & ~(power_of_two - 1)
