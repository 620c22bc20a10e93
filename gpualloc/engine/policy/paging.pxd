# How the paged backing serves a request that fits no free range: which pages it moves, makes and gives back.

from gpualloc.engine.heap.runs cimport Requester
from gpualloc.engine.state cimport Block, Heap, Lane, PoolState, SlowPath

# Each sets `first` to the start of a run of at least `size` bytes that suits `requester`.
cdef int paging_grow(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester, size_t most,
                     Block** first) noexcept nogil      # with at most `most` bytes of new pages, and no others
cdef int paging_assemble(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester,
                         Block** first) noexcept nogil  # with idle pages, and new ones for the rest
# A program that has run out frees its step and tries again with a little less. If the bytes did fit, and large pages
# wasted much, those that are idle by the next request are released then, and small ones take their place.
cdef void paging_note_failure(PoolState* pool, size_t size) noexcept nogil
cdef int paging_recover(SlowPath* slow, Lane* lane) noexcept nogil          # under WASTEFUL_PAGES, which it ends
# Closes a gap in a ring, as far as the slack and the idle pages at its end allow. Lack of memory is no failure.
cdef int paging_mend(SlowPath* slow, Heap* heap, Lane* lane, size_t size) noexcept nogil
