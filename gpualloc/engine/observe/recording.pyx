cdef unsigned PAUSE_MICROSECONDS = 1000


cdef bint pool_start_recording(PoolState* pool, Recorder* recorder, bint with_sites) noexcept nogil:
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef bint can_start = pool.recorder == NULL
    cdef Block* block = first_block(pool) if can_start else NULL
    while block != NULL:
        if block.state == LIVE:
            recorder_write(recorder, ACTION_ALLOCATE, block.address, block.requested, block_stream(block), block.site)
        block = following_block(pool, block)
    if can_start:
        pool.recorder = recorder
        set_flag(pool, WANT_SITES, with_sites)
    lock_release(ticket)
    return can_start


cdef Recorder* pool_stop_recording(PoolState* pool) noexcept nogil:
    if is_forked(pool):             # its buffer is the parent's to write
        return NULL
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef Recorder* recorder = pool.recorder
    pool.recorder = NULL
    set_flag(pool, WANT_SITES | RECORDER_BEHIND, False)
    lock_release(ticket)
    return recorder


cdef void recording_pause(SlowPath* slow) noexcept nogil:
    """Slows the program to its reader's pace. It never waits for the reader, which may need a lock of this thread's."""
    slow_path_unlock(slow)
    usleep(PAUSE_MICROSECONDS)
    slow_path_relock(slow)
    set_flag(slow.pool, RECORDER_BEHIND, slow.pool.recorder != NULL and recorder_is_behind(slow.pool.recorder))
