# The way into and out of every slow path: the lock is taken, and the pool's context made current.


cdef int slow_path_begin(SlowPath* slow, PoolState* pool) noexcept nogil:
    """Unless it gives FORKED, the lock is held afterwards and `slow_path_end` is due, even if the driver cannot be
    called."""
    if is_forked(pool):
        return FORKED
    cdef Context* context = &pool.context
    cdef int status = CONTEXT_LOST
    memset(slow, 0, sizeof(SlowPath))
    if not has_flag(pool, LOST_CONTEXT):
        status = driver_status(context.driver.enter(context, &slow.scope), "cuCtxPushCurrent")
    if status == DRIVER_ERROR and not context.driver.is_alive(context):
        status = CONTEXT_LOST
    slow.pool, slow.can_call, slow.may_fence = pool, status == OK, True
    slow.gate = context.driver.gate(context)
    if slow.gate != NULL:           # or it could be held with the lock
        slow.gate.exempt(1)
    slow_path_relock(slow)
    if status == CONTEXT_LOST and not has_flag(pool, LOST_CONTEXT):
        set_flag(pool, LOST_CONTEXT, True)
        order_forget(pool)
    return status


cdef void slow_path_end(SlowPath* slow) noexcept nogil:
    slow_path_unlock(slow)
    if slow.gate != NULL:
        slow.gate.exempt(-1)
    if slow.can_call:
        slow.pool.context.driver.leave(&slow.pool.context, &slow.scope)
