# The process's pools: for one to trim the others, and for a forked child to disown them all.

cdef void registry_hold(PoolState* pool, int change) noexcept nogil

# A pinned pool is not destroyed. `registry_next` unpins `pool` and pins the one after it; NULL starts and ends a walk.
cdef bint registry_pin(PoolState* pool) noexcept nogil          # False if there is no such pool any more
cdef void registry_unpin(PoolState* pool) noexcept nogil
cdef PoolState* registry_next(PoolState* pool) noexcept nogil
