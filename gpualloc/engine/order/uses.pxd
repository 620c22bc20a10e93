# The streams that a live block is used on, and the fences that they become when it is freed.

from gpualloc.engine.state cimport Block, Lane, PoolState, Visit

cdef int uses_add(PoolState* pool, Block* block, Lane* lane) noexcept nogil
cdef void uses_seal(Visit* visit, Block* block) noexcept nogil
