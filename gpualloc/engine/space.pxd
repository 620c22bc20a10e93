# A space is memory that shares a fate. It has heaps, a cache for each lane that uses it, a backing and rules.
#
# The default space is part of the pool, and has the backing that the pool was made with. A tag's has that backing
# too, with addresses and pages of its own. A graph's space has none, or every graph would take at least one page: it
# borrows ranges of one of those. While it is open, no other request sees them, so they are neither handed out, moved
# nor released.

from gpualloc.engine.state cimport Backing, PoolState, Space

cdef void space_init(Space* space, PoolState* pool, Backing backing) noexcept nogil     # it starts zeroed
cdef Space* space_open(PoolState* pool) noexcept nogil      # one that borrows; NULL without host memory
cdef Space* space_open_backed(PoolState* pool, const char* name) noexcept nogil     # it lasts as long as the pool
cdef void space_return_ranges(PoolState* pool, Space* space) noexcept nogil     # once nothing can use them any more
cdef void space_vacate(PoolState* pool, Space* space) noexcept nogil    # takes its lanes and key too; it stays open
cdef void space_close(PoolState* pool, Space* space) noexcept nogil
cdef void spaces_destroy(PoolState* pool) noexcept nogil    # with the pool, which has no memory left
