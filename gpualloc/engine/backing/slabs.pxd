# The slab and exact backings' memory: whole driver allocations, each a region of its own.

from gpualloc.engine.state cimport Block, Heap, SlowPath

cdef enum:
    SLAB_STEP = 2097152             # the driver maps in such steps anyway

cdef size_t slab_size(SlowPath* slow, size_t size) noexcept nogil
cdef int slabs_grow(SlowPath* slow, Heap* heap, size_t size, Block** first) noexcept nogil    # lists it as ready
cdef int slabs_release(SlowPath* slow, Heap* heap, size_t keep) noexcept nogil    # releases the lock meanwhile


cdef inline bint is_whole_slab(Block* block) noexcept nogil:
    return block.before == block.after
