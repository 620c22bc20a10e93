# The process's pools: for one to trim the others, and for a forked child to disown them all.

from gpualloc._driver cimport PINNED_MEMORY
from gpualloc.engine.state cimport PoolState

cdef void registry_add(PoolState* pool) noexcept nogil
cdef void registry_hold(PoolState* pool, int change) noexcept nogil
cdef bint registry_is_abandoned(PoolState* pool) noexcept nogil

# A pinned pool is not destroyed. `registry_next` unpins `pool` and pins the one after it; NULL starts and ends a walk.
cdef bint registry_pin(PoolState* pool) noexcept nogil          # False if there is no such pool any more
cdef void registry_unpin(PoolState* pool) noexcept nogil
cdef PoolState* registry_next(PoolState* pool) noexcept nogil
cdef bint registry_remove(PoolState* pool) noexcept nogil       # True only if the caller's pin was the last


cdef inline bint pools_compete(PoolState* one, PoolState* other) noexcept nogil:
    if one.kind == PINNED_MEMORY or other.kind == PINNED_MEMORY:
        return one.kind == other.kind and one.context.driver == other.context.driver
    return one.context.driver == other.context.driver and one.context.card == other.context.card
