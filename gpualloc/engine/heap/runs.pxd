# Runs: neighbouring free ranges with different fences, which one request may take together.

from gpualloc.engine.state cimport Block, Heap, Lane, PoolState, Visit

cdef struct Taker:                  # who asks, and so which unfinished fences are no obstacle
    Lane* lane                      # its own; NULL if it can take only what has finished
    bint waits                      # any that has an event

cdef bint range_suits(Block* block, Taker taker) noexcept nogil
cdef Block* run_start(Block* following, Taker taker) noexcept nogil
cdef size_t run_size(Block* first, Taker taker, size_t enough) noexcept nogil
cdef Block* run_find(Visit* visit, Heap* heap, size_t size, Taker taker) noexcept nogil
cdef bint runs_join_split_pages(PoolState* pool, Heap* heap, Taker taker) noexcept nogil
cdef int run_take(Visit* visit, Lane* lane, Block* first, size_t size) noexcept nogil
