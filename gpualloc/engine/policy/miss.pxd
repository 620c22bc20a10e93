# The one slow path of allocation: ever costlier ways to find memory, in order.

from gpualloc.engine.state cimport Block, Lane, SlowPath

# Gives an unlisted block of `size` bytes, safe to use on `lane`, which has a cache and is pinned. May release the lock.
cdef int miss_refill(SlowPath* slow, Lane* lane, size_t size, Block** found) noexcept nogil
