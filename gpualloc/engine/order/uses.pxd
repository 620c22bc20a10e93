# The streams that a live block is used on, and the fences that they become when it is freed.

from libc.stdint cimport uint64_t

from gpualloc.engine.state cimport Block, Lane, SlowPath, Space

cdef int uses_add(SlowPath* slow, Block* block, Lane* lane) noexcept nogil
cdef void uses_end(SlowPath* slow, Block* block, Lane* lane) noexcept nogil     # its stream will get no more work
cdef void uses_seal(SlowPath* slow, Block* block) noexcept nogil
# A private space stays open until the work now queued on `lane` has ended. False without host memory.
cdef bint space_outlast(SlowPath* slow, Space* space, Lane* lane) noexcept nogil


cdef inline uint64_t key_for_uses(Block* block) noexcept nogil:
    """While a live block's space is being sent requests, a capture that uses or frees it is one of that space's."""
    return block.fence.lane.space.by_key.key if block.fence.lane.space.entries > 0 else 0
