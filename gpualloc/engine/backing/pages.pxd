# The paged backing's memory: mapping new pages, moving idle ones to where they are needed, and giving them back.

from gpualloc.engine.backing.plan cimport Plan
from gpualloc.engine.state cimport Block, Heap, Lane, PoolState, SlowPath

# Maps the plan's sources, and `fresh` bytes of new pages of at most `page_size`. Sets `first` to the start of the run
# that holds the request. A failure changes nothing.
cdef int pages_carry_out(SlowPath* slow, Lane* lane, Plan* plan, size_t fresh, size_t page_size,
                         Block** first) noexcept nogil
# Releases ready pages that are larger than `spared`, until the pool has at most `keep` bytes reserved or `looks`
# ranges have been examined.
cdef int pages_release(SlowPath* slow, Heap* heap, size_t keep, size_t spared, size_t looks) noexcept nogil
cdef int release_from(SlowPath* slow, Block* block, size_t keep, size_t spared) noexcept nogil     # leaves them mapped
cdef size_t whole_page_bytes(PoolState* pool, Block* block) noexcept nogil      # of a free range
