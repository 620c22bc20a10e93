# How the paged backing serves a request that fits no free range: which pages it moves, makes and gives back.

from gpualloc.engine.heap.runs cimport Requester
from gpualloc.engine.state cimport Block, Heap, Lane, SlowPath

# Each sets `first` to the start of a run of at least `size` bytes that suits `requester`.
cdef int paging_grow(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester, size_t most,
                     Block** first) noexcept nogil      # with at most `most` bytes of new pages, and no others
cdef int paging_assemble(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester,
                         Block** first) noexcept nogil  # with idle pages, and new ones for the rest
# Closes a gap in a ring, as far as the slack and the idle pages at its end allow. Lack of memory is no failure.
cdef int paging_mend(SlowPath* slow, Heap* heap, Lane* lane, size_t size) noexcept nogil
