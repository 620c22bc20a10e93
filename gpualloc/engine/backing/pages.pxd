# The paged backing's memory: mapping new pages, moving idle ones to where they are needed, and giving them back.

from gpualloc.engine.backing.plan cimport Plan
from gpualloc.engine.state cimport Block, Heap, Lane, PoolState, SlowPath

cdef struct Sizes:
    size_t above
    size_t up_to

# Maps the plan's sources, and `fresh` bytes of new pages of at most `page_size`. Sets `first` to the start of the run
# that holds the request. A failure changes nothing.
cdef int pages_carry_out(SlowPath* slow, Lane* lane, Plan* plan, size_t fresh, size_t page_size,
                         Block** first) noexcept nogil
# Releases ready pages of those sizes, until the pool has at most `keep` bytes reserved or `looks` ranges have been
# examined.
cdef int pages_release(SlowPath* slow, Heap* heap, size_t keep, Sizes sizes, size_t looks) noexcept nogil
cdef int release_from(SlowPath* slow, Block* block, size_t keep, Sizes sizes) noexcept nogil   # leaves them mapped
cdef size_t whole_page_bytes(PoolState* pool, Block* block) noexcept nogil      # of a free range
