# How much a pool may reserve: the hard bounds, and the slack that trades memory for fewer driver calls.

from gpualloc.engine.state cimport Heap, PoolState, SlowPath

# What the limit and the device would allow once `released` bytes had been given back.
cdef int budget_room(SlowPath* slow, size_t released, size_t* room) noexcept nogil
cdef int budget_allows(SlowPath* slow, size_t nbytes, size_t released) noexcept nogil    # OK, or OUT_OF_MEMORY
cdef void budget_reserve(PoolState* pool, Heap* heap, size_t nbytes) noexcept nogil
cdef void budget_release(PoolState* pool, Heap* heap, size_t nbytes) noexcept nogil
cdef void budget_pass(Heap* giver, Heap* taker, size_t nbytes) noexcept nogil
cdef void budget_watch_limit(PoolState* pool) noexcept nogil
cdef void budget_note_demand(PoolState* pool, size_t size) noexcept nogil
cdef size_t budget_slack(PoolState* pool, Heap* heap) noexcept nogil


cdef inline size_t surplus(size_t amount, size_t needed) noexcept nogil:
    return amount - needed if amount > needed else 0


cdef inline size_t live_on_card(PoolState* pool) noexcept nogil:
    """A little too low, since a page that is away need not be full."""
    return surplus(pool.counters.live_bytes, pool.away_bytes)


cdef inline size_t budget_short_of_end(PoolState* pool) noexcept nogil:
    """How far the pool may grow by memory that will lie idle."""
    return surplus(pool.idle_ceiling, pool.counters.reserved_bytes)
