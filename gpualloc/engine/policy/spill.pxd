# The last remedy: a block that gets what the card still has, and host pages for the rest.

from gpualloc.engine.state cimport Block, Heap, Lane, SlowPath

# Gives an unlisted block of `size` bytes, safe to use on `lane`, which is pinned. May release the lock.
cdef int spill_obtain(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil
