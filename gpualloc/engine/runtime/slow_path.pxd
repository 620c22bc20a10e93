# The way into and out of every slow path.

from gpualloc.engine.runtime.platform cimport atomic_load, atomic_store, lock_acquire, lock_release
from gpualloc.engine.state cimport IN_FORKED_CHILD, PoolState, Visit

# Unless it gives FORKED, the lock is held afterwards and `visit_end` is due, even if the driver cannot be called.
cdef int visit_begin(Visit* visit, PoolState* pool) noexcept nogil
cdef void visit_end(Visit* visit) noexcept nogil


cdef inline bint has_detour(PoolState* pool, int detours) noexcept nogil:
    return atomic_load(&pool.detours) & detours != 0


cdef inline bint is_forked(PoolState* pool) noexcept nogil:
    return has_detour(pool, IN_FORKED_CHILD)


cdef inline void set_detour(PoolState* pool, int detour, bint is_on) noexcept nogil:
    """Under the lock."""
    atomic_store(&pool.detours, pool.detours | detour if is_on else pool.detours & ~detour)


cdef inline void visit_unlock(Visit* visit) noexcept nogil:
    """Before anything that blocks. Whatever the caller has not detached or pinned may change."""
    lock_release(visit.ticket)


cdef inline void visit_relock(Visit* visit) noexcept nogil:
    visit.ticket = lock_acquire(&visit.pool.lock)
