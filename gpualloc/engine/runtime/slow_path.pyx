from libc.stdint cimport UINT64_MAX

from gpualloc._driver cimport Context
from gpualloc.engine.runtime.failure cimport driver_status
from gpualloc.engine.runtime.platform cimport CONTEXT_LOST, FORKED, OK
from gpualloc.engine.state cimport LOST_CONTEXT, Lane





cdef int slow_path_begin(SlowPath* slow, PoolState* pool) noexcept nogil:
    if is_forked(pool):
        return FORKED
    cdef Context* context = &pool.context
    cdef int status = CONTEXT_LOST
    if not has_flag(pool, LOST_CONTEXT) and context.driver.is_alive(context):
        status = driver_status(context.driver.enter(context, &slow.scope), "cuCtxPushCurrent")
    slow.pool = pool
    slow.can_call = status == OK
    slow.can_wait = False
    slow.device_is_short = False
    slow.lacks_addresses = False
    slow_path_relock(slow)
    if status == CONTEXT_LOST and not has_flag(pool, LOST_CONTEXT):
        forget_context(pool)
    return status


cdef void slow_path_end(SlowPath* slow) noexcept nogil:
    slow_path_unlock(slow)
    if slow.can_call:
        slow.pool.context.driver.leave(&slow.pool.context, &slow.scope)


cdef void forget_context(PoolState* pool) noexcept nogil:
    """Its work has ended and its events are gone, so every fence, now and to come, has finished."""
    cdef Lane* lane = pool.lanes
    set_flag(pool, LOST_CONTEXT, True)
    pool.progress += 1
    while lane != NULL:
        lane.finished = lane.recorded = UINT64_MAX
        lane.mark_count = 0
        lane = lane.next
