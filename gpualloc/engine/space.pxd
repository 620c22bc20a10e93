# A space is memory that shares a fate. It has heaps, a cache for each lane that uses it, a backing and rules.
#
# The default space is part of the pool, and has the backing that the pool was made with. A graph's space has no pages
# of its own, or every graph would take at least one: it borrows ranges of the default space. While it is open, no other
# request sees those, so they are neither handed out, moved nor released.

from gpualloc._driver cimport MemoryKind
from gpualloc.engine.state cimport Backing, PoolState, Space

cdef void space_init(Space* space, Backing backing, MemoryKind kind) noexcept nogil     # it starts zeroed
cdef Space* space_open(PoolState* pool) noexcept nogil      # one that borrows; NULL without host memory
cdef void space_return_ranges(PoolState* pool, Space* space) noexcept nogil     # once nothing can use them any more
cdef void space_close(PoolState* pool, Space* space) noexcept nogil
