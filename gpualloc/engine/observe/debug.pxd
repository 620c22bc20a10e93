# Debug mode: guard bytes behind each block, and a quarantine in which freed blocks must keep their poison.
# Everything here waits on the host, and so releases the lock. Blocks that a capture touches go unchecked.

from gpualloc.engine.runtime.platform cimport BlockHandle
from gpualloc.engine.state cimport Block, SlowPath

cdef enum:
    GUARD_BYTES = 256

cdef void debug_guard(SlowPath* slow, Block* block) noexcept nogil            # on one that has just been handed out
cdef int debug_quarantine(SlowPath* slow, Block* block) noexcept nogil        # takes over a block with sealed fences
cdef int debug_drain(SlowPath* slow, size_t keep) noexcept nogil
cdef void debug_refuse(SlowPath* slow, BlockHandle* handle) noexcept nogil           # says why a token was not accepted
