
cdef int certain_room(SlowPath* slow, size_t released, size_t* room) noexcept nogil:
    """A pool of host or managed memory may ask for more than is free now, but cannot count on getting it."""
    cdef Context* context = &slow.pool.context
    cdef size_t free_bytes = SIZE_MAX - released, total_bytes
    cdef int status = budget_room(slow, released, room)
    if slow.pool.kind == PINNED_MEMORY:
        slow_path_unlock(slow)
        free_bytes = min(free_bytes, context.driver.pinnable_bytes(context))
        slow_path_relock(slow)
    elif slow.pool.kind == MANAGED_MEMORY and status == OK:
        status = driver_status(context.driver.memory_info(context, &free_bytes, &total_bytes), "cuMemGetInfo")
    room[0] = min(room[0], free_bytes + released)
    return status


cdef int pool_largest_allocatable(PoolState* pool, size_t* largest) noexcept nogil:
    """The larger of the longest free range, and what could be made of all that a trim would release."""
    cdef SlowPath slow
    cdef size_t room = 0
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return status
    if status == OK and has_flag(pool, OVER_LIMIT):     # as an allocation would
        status = trim_to_budget(&slow)
    lanes_gather(&slow, NULL)
    cdef Idle idle = trim_foresee(pool)
    status = status or certain_room(&slow, idle.releasable, &room)
    room -= room % pool.backing.growth_step(pool)
    largest[0] = min(max(idle.longest, room), pool.budget.limit, <size_t>1 << (SIZE_BITS - 1))
    if has_flag(pool, DEBUGGING):
        largest[0] -= min(largest[0], GUARD_BYTES)
    slow_path_end(&slow)
    return status
