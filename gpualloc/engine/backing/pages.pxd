# The paged backing's memory: mapping new pages, moving idle ones to where they are needed, and giving them back.

from gpualloc.engine.heap.runs cimport Requester
from gpualloc.engine.state cimport Block, Heap, Lane, SlowPath

# Each sets `first` to the start of a run of at least `size` bytes that suits `requester`. A failure changes nothing.
cdef int pages_grow(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester, size_t most,
                    Block** first) noexcept nogil       # with at most `most` bytes of new pages, and no others
cdef int pages_assemble(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester,
                        Block** first) noexcept nogil   # with idle pages, and new ones for the rest

cdef size_t pages_idle_bytes(SlowPath* slow, Heap* heap, Requester requester) noexcept nogil
cdef int pages_release(SlowPath* slow, Heap* heap, size_t keep) noexcept nogil    # until the pool has `keep` reserved
