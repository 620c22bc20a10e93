# What is noted of a block that goes to its caller or comes back: the counters, and the recording.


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
    record_row(pool, ACTION_ALLOCATE, block.address, block.requested, block.lane.stream, site)


cdef inline void count_free(PoolState* pool, Block* block, void* stream) noexcept nogil:
    pool.counters.frees += 1
    pool.counters.live_bytes -= block.requested
    record_row(pool, ACTION_FREE, block.address, block.requested, stream, NULL)
