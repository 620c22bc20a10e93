# The process's pools: for one to trim the others, and for a forked child to disown them all.

cdef void registry_hold(PoolState* pool, int change) noexcept nogil

# A visited pool is not destroyed. `registry_next` leaves `pool` and visits the next; NULL starts and ends a walk.
cdef bint registry_visit(PoolState* pool) noexcept nogil          # False if there is no such pool any more
cdef void registry_leave(PoolState* pool) noexcept nogil
cdef PoolState* registry_next(PoolState* pool) noexcept nogil
