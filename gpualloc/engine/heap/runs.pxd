# Runs: neighbouring free ranges with different fences, which one request may take together.

from gpualloc.engine.state cimport Block, Heap, Lane, PoolState, SlowPath

cdef struct Requester:                  # who asks, and so which unfinished fences are no obstacle
    Lane* lane                      # its own; NULL if it can take only what has finished
    bint waits                      # any that has an event

cdef bint range_suits(Block* block, Requester requester) noexcept nogil
cdef Block* run_start(Block* following, Requester requester) noexcept nogil
cdef size_t run_size(Block* first, Requester requester, size_t enough) noexcept nogil
cdef Block* run_find(SlowPath* slow, Heap* heap, size_t size, Requester requester) noexcept nogil
cdef bint runs_join_split_pages(PoolState* pool, Heap* heap, Requester requester) noexcept nogil
cdef int run_take(SlowPath* slow, Lane* lane, Block* first, size_t size) noexcept nogil
