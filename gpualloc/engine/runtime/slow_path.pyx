cdef double PAUSE_SECONDS = 20e-6


cdef inline size_t sweep_of(SlowPath* slow) noexcept nogil:
    """How many ranges a search may examine. Whoever gets its result must not assume that it saw them all."""
    return SIZE_MAX if slow.is_thorough else slow.pool.cutoffs.sweep


cdef inline void slow_path_unlock(SlowPath* slow) noexcept nogil:
    """Before anything that blocks. Whatever the caller has not detached or set apart may change."""
    lock_release(slow.ticket)


cdef inline void slow_path_relock(SlowPath* slow) noexcept nogil:
    slow.ticket = lock_acquire(&slow.pool.lock)


cdef inline void slow_path_nap(SlowPath* slow) noexcept nogil:
    """While another thread finishes what it does without the lock."""
    slow_path_unlock(slow)
    usleep(100)
    slow_path_relock(slow)


cdef double seconds_now() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef double slow_path_pause(SlowPath* slow) noexcept nogil:
    """Spins for 20 us without the lock, where a nap takes ten times as long. Gives the seconds that have really
    passed."""
    cdef double began = seconds_now()
    slow_path_unlock(slow)
    while seconds_now() < began + PAUSE_SECONDS:
        pass                        # yielding would give away milliseconds on a busy host
    slow_path_relock(slow)
    return seconds_now() - began


cdef int invariant_broken(PoolState* pool, const char* what) noexcept nogil:
    """Gives CORRUPTED, with a fault to take."""
    snprintf(pool.debug.fault, FAULT_BYTES, "broken invariant: %s", what)
    last_failure().pool = pool
    return CORRUPTED
