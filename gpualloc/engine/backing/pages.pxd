# The paged backing's memory: mapping new pages, moving idle ones to where they are needed, and giving them back.

from gpualloc.engine.heap.runs cimport Taker
from gpualloc.engine.state cimport Block, Heap, Lane, Visit

# Each sets `first` to the start of a run of at least `size` bytes that suits `taker`. A failure changes nothing.
cdef int pages_grow(Visit* visit, Heap* heap, Lane* lane, size_t size, Taker taker, size_t most,
                    Block** first) noexcept nogil       # with at most `most` bytes of new pages, and no others
cdef int pages_assemble(Visit* visit, Heap* heap, Lane* lane, size_t size, Taker taker,
                        Block** first) noexcept nogil   # with idle pages, and new ones for the rest

cdef size_t pages_idle_bytes(Visit* visit, Heap* heap, Taker taker) noexcept nogil
cdef int pages_release(Visit* visit, Heap* heap, size_t keep) noexcept nogil    # until the pool has `keep` reserved
