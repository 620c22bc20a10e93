# The way into and out of every slow path: taking the lock, making the context current, and undoing both.

from libc.stdint cimport SIZE_MAX
from posix.unistd cimport usleep

from gpualloc.engine.runtime.platform cimport atomic_load, atomic_store, lock_acquire, lock_release
from gpualloc.engine.state cimport IN_FORKED_CHILD, PoolState, SlowPath

# Unless it gives FORKED, the lock is held afterwards and `slow_path_end` is due, even if the driver cannot be called.
cdef int slow_path_begin(SlowPath* slow, PoolState* pool) noexcept nogil
cdef void slow_path_end(SlowPath* slow) noexcept nogil
# Spins for 20 us without the lock, where a nap takes ten times as long. Gives the seconds that have really passed.
cdef double slow_path_pause(SlowPath* slow) noexcept nogil
cdef int invariant_broken(PoolState* pool, const char* what) noexcept nogil     # gives CORRUPTED, with a fault to take


cdef inline bint has_flag(PoolState* pool, int flags) noexcept nogil:
    return atomic_load(&pool.flags) & flags != 0


cdef inline bint is_forked(PoolState* pool) noexcept nogil:
    return has_flag(pool, IN_FORKED_CHILD)


cdef inline void set_flag(PoolState* pool, int flag, bint is_on) noexcept nogil:
    """Under the lock."""
    atomic_store(&pool.flags, pool.flags | flag if is_on else pool.flags & ~flag)


cdef inline size_t sweep_of(SlowPath* slow) noexcept nogil:
    """How many ranges a search may examine. Whoever gets its result must not assume that it saw them all."""
    return SIZE_MAX if slow.is_thorough else slow.pool.cutoffs.sweep


cdef inline void slow_path_unlock(SlowPath* slow) noexcept nogil:
    """Before anything that blocks. Whatever the caller has not detached or pinned may change."""
    lock_release(slow.ticket)


cdef inline void slow_path_relock(SlowPath* slow) noexcept nogil:
    slow.ticket = lock_acquire(&slow.pool.lock)


cdef inline void slow_path_nap(SlowPath* slow) noexcept nogil:
    """While another thread finishes what it does without the lock."""
    slow_path_unlock(slow)
    usleep(100)
    slow_path_relock(slow)
