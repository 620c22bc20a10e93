# What is noted of a block that goes to its caller or comes back: the counters, and the recording.

from libc.stdint cimport uintptr_t

from gpualloc.engine.observe.recorder cimport ACTION_ALLOCATE, ACTION_FREE, Action, recorder_write
from gpualloc.engine.runtime.platform cimport unlikely
from gpualloc.engine.runtime.slow_path cimport set_flag
from gpualloc.engine.state cimport RECORDER_BEHIND, Block, Counters, PoolState, Space


cdef inline void record_row(PoolState* pool, Action action, uintptr_t address, size_t nbytes, void* stream,
                            const char* site) noexcept nogil:
    if unlikely(pool.recorder != NULL) and recorder_write(pool.recorder, action, address, nbytes, stream, site):
        set_flag(pool, RECORDER_BEHIND, True)


cdef inline void count_allocation(PoolState* pool, Block* block, const char* site) noexcept nogil:
    """For a block that has been handed out."""
    block.site = site
    pool.counters.allocations += 1
    pool.counters.live_bytes += block.requested
    if unlikely(pool.counters.live_bytes > pool.counters.peak_live_bytes):
        pool.counters.peak_live_bytes = pool.counters.live_bytes
    record_row(pool, ACTION_ALLOCATE, block.address, block.requested, block.fence.lane.stream, site)


cdef inline void count_free(PoolState* pool, Block* block, void* stream) noexcept nogil:
    pool.counters.frees += 1
    pool.counters.live_bytes -= block.requested
    record_row(pool, ACTION_FREE, block.address, block.requested, stream, NULL)


cdef inline size_t live_blocks_of(Counters* counters) noexcept nogil:
    return counters.allocations - counters.frees


cdef inline void count_in_space(Space* space, Block* block, int sign) noexcept nogil:
    """The default space's share is not counted, which spares its hits."""
    if space.number != 0:
        space.counters.allocations += sign > 0
        space.counters.frees += sign < 0
        space.counters.live_bytes += sign * block.requested
        space.counters.peak_live_bytes = max(space.counters.peak_live_bytes, space.counters.live_bytes)


cdef inline void fold_peak(PoolState* pool) noexcept nogil:
    """Two readers each want the peak since they last started afresh, and a hit keeps only one."""
    pool.peak_since_reset = max(pool.peak_since_reset, pool.counters.peak_live_bytes)
    pool.peak_since_sample = max(pool.peak_since_sample, pool.counters.peak_live_bytes)
    pool.counters.peak_live_bytes = pool.counters.live_bytes


cdef inline Counters counters_of(PoolState* pool) noexcept nogil:
    cdef Counters counters = pool.counters
    counters.peak_live_bytes = max(counters.peak_live_bytes, pool.peak_since_reset)
    return counters
