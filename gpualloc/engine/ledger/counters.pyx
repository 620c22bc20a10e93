cdef inline size_t live_blocks_of(Counters* counters) noexcept nogil:
    return counters.allocations - counters.frees


cdef inline void count_in_space(Space* space, Block* block, int sign) noexcept nogil:
    """The default space's share is not counted, which spares its hits."""
    if space.number != 0:
        space.tag.counters.allocations += sign > 0
        space.tag.counters.frees += sign < 0
        space.tag.counters.live_bytes += sign * block.requested
        space.tag.counters.peak_live_bytes = max(space.tag.counters.peak_live_bytes, space.tag.counters.live_bytes)


cdef inline void fold_peak(PoolState* pool) noexcept nogil:
    """Two readers each want the peak since they last started afresh, and a hit keeps only one."""
    pool.peaks.since_reset = max(pool.peaks.since_reset, pool.counters.peak_live_bytes)
    pool.peaks.since_sample = max(pool.peaks.since_sample, pool.counters.peak_live_bytes)
    pool.counters.peak_live_bytes = pool.counters.live_bytes


cdef inline Counters counters_of(PoolState* pool) noexcept nogil:
    cdef Counters counters = pool.counters
    counters.peak_live_bytes = max(counters.peak_live_bytes, pool.peaks.since_reset)
    return counters


cdef void count_peak_reserved(Heap* heap) noexcept nogil:
    """Once the driver has granted what was counted in advance."""
    cdef Counters* own = &heap.space.tag.counters
    cdef Counters* total = &heap.space.pool.counters
    own.peak_reserved_bytes = max(own.peak_reserved_bytes, own.reserved_bytes)
    total.peak_reserved_bytes = max(total.peak_reserved_bytes, total.reserved_bytes)
