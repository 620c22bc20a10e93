# The streams that a live block is used on, and the fences that they become when it is freed.

from gpualloc.engine.state cimport Block, Lane, PoolState, SlowPath

cdef int uses_add(PoolState* pool, Block* block, Lane* lane) noexcept nogil
cdef void uses_seal(SlowPath* slow, Block* block) noexcept nogil
