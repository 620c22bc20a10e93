# Pages that are away from the card: asleep, spilled or dropped.
#
# A free range that touches such a page is *stranded*. No ordinary request sees it, so the card's pages are always
# preferred, and nobody is handed addresses with nothing behind them. Once its fences have finished it is sorted: whole
# pages that are away are given up, parts on the card become free again, and the rest waits for its neighbours.

from gpualloc.engine.heap.granules cimport Page
from gpualloc.engine.state cimport BlockState, Heap, PoolState, SlowPath

# These make a page from the supply back its addresses, or stop doing so, in the pool's records.
cdef void away_enter(PoolState* pool, Page page) noexcept nogil
cdef void away_uncount(PoolState* pool, Page page) noexcept nogil

cdef void away_relist(PoolState* pool, Heap* heap, BlockState state) noexcept nogil     # after pages changed places
cdef int away_sort(SlowPath* slow) noexcept nogil       # what fails stays queued
