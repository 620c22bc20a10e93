# The one slow path of allocation: ever costlier ways to find memory, in order.

from gpualloc.engine.state cimport Block, Lane, Visit

# Gives an unlisted block of `size` bytes, safe to use on `lane`. May release the lock.
cdef int miss_refill(Visit* visit, Lane* lane, size_t size, Block** found) noexcept nogil
