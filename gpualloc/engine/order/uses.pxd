# The streams that a live block is used on, and the fences that they become when it is freed.

from gpualloc.engine.state cimport Block, Lane, SlowPath

cdef int uses_add(SlowPath* slow, Block* block, Lane* lane) noexcept nogil
cdef void uses_end(SlowPath* slow, Block* block, Lane* lane) noexcept nogil     # its stream will get no more work
cdef void uses_seal(SlowPath* slow, Block* block) noexcept nogil
