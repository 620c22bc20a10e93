# Changing a pool's settings. Each pool_ call takes the lock itself, and may block.

# `setting` is the pool's limit or its headroom. Trims down to the new value.
cdef int pool_set_budget(PoolState* pool, size_t* setting, size_t value) noexcept nogil
cdef int pool_set_slack(PoolState* pool, double slack) noexcept nogil
cdef int pool_set_spill(PoolState* pool, size_t nbytes, SpillWarning warn) noexcept nogil
cdef void pool_spare_end_of_card(PoolState* pool, bint is_spared) noexcept nogil
# Sizes and addresses become multiples of `step`, a power of two, unless they are of a larger one already.
cdef void pool_align(PoolState* pool, size_t step) noexcept nogil
cdef void pool_cap_idle(PoolState* pool, size_t idle_limit) noexcept nogil
cdef void pool_start_debugging(PoolState* pool) noexcept nogil
cdef int pool_grant_peer(PoolState* pool, const Context* peer) noexcept nogil
cdef int pool_shrink_cutoffs(PoolState* pool) noexcept nogil    # so that a small test crosses them all the time
