# Which page backs an address of a paged heap, and where that page is.

from libc.stdint cimport uint64_t, uintptr_t

from gpualloc.engine.state cimport ON_CARD, Block, Granule, Heap, Place, PoolState

cdef struct Page:                   # one handle of the driver's, which is mapped, moved and released only as a whole
    uint64_t handle                 # without host pages, a sleeping one has the address of a pinned copy here
    uintptr_t address
    size_t size
    Heap* heap
    Place place
    bint is_mapped
    bint starts_region              # only from `page_at`

# The table for `size` bytes of addresses, zeroed; NULL without host memory. Only the parts that are used cost anything.
cdef Granule* granules_create(PoolState* pool, size_t size) noexcept nogil
cdef void granules_destroy(PoolState* pool, Granule* granules, size_t size) noexcept nogil
cdef Page page_at(PoolState* pool, Heap* heap, uintptr_t address) noexcept nogil    # one must have been noted there
cdef void page_note(PoolState* pool, Page page) noexcept nogil
cdef bint has_page_away(Block* block) noexcept nogil


cdef inline Page card_page(Heap* heap, uint64_t handle, uintptr_t address, size_t size) noexcept nogil:
    return Page(handle, address, size, heap, ON_CARD, True, False)


cdef inline bint page_is_away(Page page) noexcept nogil:
    """Anything but an ordinary page. A page of the card is unmapped while it leaves, or if the driver has failed."""
    return page.place != ON_CARD or not page.is_mapped


cdef inline bint block_is_away(Block* block) noexcept nogil:
    return block.heap.away_bytes != 0 and has_page_away(block)
