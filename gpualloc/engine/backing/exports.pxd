# Live blocks of the paged backing, for other processes to map. Each call takes the lock itself.
#
# Only a sleep or a wake takes a page from under a live block. A page that is away cannot be exported, and a space
# cannot sleep between `export_begin` and `export_end`: so an exported page stays where it is.

cdef struct ExportedPage:
    uintptr_t address
    size_t size
    int descriptor                  # the caller closes it

cdef bint export_is_live(PoolState* pool, BlockHandle* handle) noexcept nogil
# These two give INVALID_ARGUMENT for a block that has been freed. `space` is NULL if any of its pages is away.
cdef int export_begin(PoolState* pool, BlockHandle* handle, Space** space) noexcept nogil
cdef int export_page(PoolState* pool, BlockHandle* handle, uintptr_t address, ExportedPage* page) noexcept nogil
cdef void export_end(Space* space, size_t nbytes) noexcept nogil    # with the handle's `nbytes`

# For the other backings, whose memory is shared by whole allocations: the start of the one that has this live block.
cdef uintptr_t allocation_of(PoolState* pool, BlockHandle* handle) noexcept nogil
