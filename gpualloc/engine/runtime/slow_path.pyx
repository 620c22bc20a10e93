from libc.stdint cimport UINT64_MAX

from gpualloc._driver cimport Context
from gpualloc.engine.runtime.failure cimport driver_status
from gpualloc.engine.runtime.platform cimport CONTEXT_LOST, FORKED, OK
from gpualloc.engine.state cimport LOST_CONTEXT, Lane


cdef int visit_begin(Visit* visit, PoolState* pool) noexcept nogil:
    if is_forked(pool):
        return FORKED
    cdef Context* context = &pool.context
    cdef int status = CONTEXT_LOST
    if not has_detour(pool, LOST_CONTEXT) and context.driver.is_alive(context):
        status = driver_status(context.driver.enter(context, &visit.scope), "cuCtxPushCurrent")
    visit.pool = pool
    visit.can_call = status == OK
    visit.can_wait = False
    visit.device_is_short = False
    visit.lacks_addresses = False
    visit_relock(visit)
    if status == CONTEXT_LOST and not has_detour(pool, LOST_CONTEXT):
        forget_context(pool)
    return status


cdef void visit_end(Visit* visit) noexcept nogil:
    visit_unlock(visit)
    if visit.can_call:
        visit.pool.context.driver.leave(&visit.pool.context, &visit.scope)


cdef void forget_context(PoolState* pool) noexcept nogil:
    """Its work has ended and its events are gone, so every fence, now and to come, has finished."""
    cdef Lane* lane = pool.lanes
    set_detour(pool, LOST_CONTEXT, True)
    pool.progress += 1
    while lane != NULL:
        lane.finished = lane.recorded = UINT64_MAX
        lane.mark_count = 0
        lane = lane.next
