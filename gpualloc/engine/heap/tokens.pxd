# The token by which a caller names a live block: its node's address, so that a free needs no lookup, and the node's
# generation, so that a stale token is refused. A node whose generations are used up is replaced, so none ever repeats.

cdef enum:
    GENERATION_SHIFT = 41           # ADDRESS_BITS - NODE_ALIGNMENT_BITS
    MOST_GENERATIONS = 8388607      # all that the other 23 bits hold


cdef inline Block* block_of(BlockHandle* handle) noexcept nogil:
    return <Block*><uintptr_t>(handle.token << (64 - GENERATION_SHIFT) >> (64 - ADDRESS_BITS))


cdef inline bint is_latest(BlockHandle* handle) noexcept nogil:
    return block_of(handle).generation == handle.token >> GENERATION_SHIFT


cdef inline bint is_held_by(BlockHandle* handle, void* owner) noexcept nogil:
    cdef Block* block = block_of(handle)
    return likely(block.owner == owner) and is_latest(handle) and block.state == LIVE


cdef inline void handle_clear(BlockHandle* handle) noexcept nogil:
    handle.ptr = NULL
    handle.nbytes = 0
    handle.token = 0


cdef inline void block_make_live(Block* block, Lane* lane, size_t nbytes) noexcept nogil:
    block.state = LIVE
    block.requested = nbytes
    block.lane = lane
    lane.blocks += 1


cdef inline void block_hand_out(Block* block, Lane* lane, size_t nbytes, BlockHandle* handle) noexcept nogil:
    block_make_live(block, lane, nbytes)
    block.generation += 1
    handle.ptr = <void*>block.address
    handle.nbytes = nbytes
    handle.token = <uintptr_t>block >> NODE_ALIGNMENT_BITS | <uint64_t>block.generation << GENERATION_SHIFT


cdef inline bint is_worn_out(PoolState* pool, Block* block) noexcept nogil:
    return block.generation >= pool.cutoffs.generations
