# A block's passage to and from its caller: tokens, counters and the recording.

from libc.stdint cimport uint64_t, uintptr_t

from gpualloc.engine.observe.recorder cimport ACTION_ALLOCATE, ACTION_FREE, recorder_write
from gpualloc.engine.runtime.platform cimport BlockHandle, unlikely
from gpualloc.engine.state cimport LIVE, Block, Lane, PoolState




cdef enum:
    GENERATION_SHIFT = 48           # a token is the node's address, below its generation


cdef inline Block* block_of(BlockHandle* handle) noexcept nogil:
    return <Block*><uintptr_t>(handle.token & ((<uint64_t>1 << GENERATION_SHIFT) - 1))


cdef inline bint is_latest(BlockHandle* handle) noexcept nogil:
    return block_of(handle).generation == handle.token >> GENERATION_SHIFT


cdef inline bint is_held_by(BlockHandle* handle, void* owner) noexcept nogil:
    cdef Block* block = block_of(handle)
    return block.owner == owner and is_latest(handle) and block.state == LIVE


cdef inline void handle_clear(BlockHandle* handle) noexcept nogil:
    handle.ptr = NULL
    handle.nbytes = 0
    handle.token = 0


cdef inline void block_hand_out(Block* block, Lane* lane, size_t nbytes, BlockHandle* handle) noexcept nogil:
    block.state = LIVE
    block.generation += 1
    block.requested = nbytes
    block.fence.lane = lane
    lane.users += 1
    handle.ptr = <void*>block.address
    handle.nbytes = nbytes
    handle.token = <uintptr_t>block | <uint64_t>block.generation << GENERATION_SHIFT


cdef inline void ledger_open(PoolState* pool, Block* block, const char* site) noexcept nogil:
    """For a block that has been handed out."""
    block.site = site
    pool.counters.live_blocks += 1
    pool.counters.live_bytes += block.requested
    if unlikely(pool.counters.live_bytes > pool.counters.peak_live_bytes):
        pool.counters.peak_live_bytes = pool.counters.live_bytes
    if unlikely(pool.recorder != NULL):
        recorder_write(pool.recorder, ACTION_ALLOCATE, block.address, block.requested, block.fence.lane.stream, site)


cdef inline void ledger_close(PoolState* pool, Block* block, void* stream) noexcept nogil:
    pool.counters.live_blocks -= 1
    pool.counters.live_bytes -= block.requested
    if unlikely(pool.recorder != NULL):
        recorder_write(pool.recorder, ACTION_FREE, block.address, block.requested, stream, NULL)
