# The one slow path of allocation: ever costlier ways to find memory, in order.

from gpualloc.engine.heap.ranges cimport heap_number_for
from gpualloc.engine.state cimport Block, Heap, Lane, SlowPath, Space

# Gives an unlisted block of `size` bytes, safe to use on `lane`, which has a cache and is pinned. May release the lock.
cdef int miss_refill(SlowPath* slow, Space* space, Lane* lane, size_t size, Block** found) noexcept nogil


cdef inline Heap* heap_for(Space* space, size_t size) noexcept nogil:
    return &space.heaps[heap_number_for(space, size)]
