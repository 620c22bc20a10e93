from libc.stdint cimport UINT64_MAX
from libc.stdio cimport snprintf
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from gpualloc._driver cimport Context
from gpualloc.engine.runtime.failure cimport driver_status, last_failure
from gpualloc.engine.runtime.platform cimport CONTEXT_LOST, CORRUPTED, FORKED, OK
from gpualloc.engine.state cimport FAULT_BYTES, LOST_CONTEXT, Lane

cdef double PAUSE_SECONDS = 20e-6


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
    slow.is_thorough = False
    slow.device_is_short = False
    slow.host_is_short = False
    slow.asks_driver = False
    slow.lacks_addresses = False
    slow_path_relock(slow)
    if status == CONTEXT_LOST and not has_flag(pool, LOST_CONTEXT):
        forget_context(pool)
    return status


cdef void slow_path_end(SlowPath* slow) noexcept nogil:
    slow_path_unlock(slow)
    if slow.can_call:
        slow.pool.context.driver.leave(&slow.pool.context, &slow.scope)


cdef double seconds_now() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef double slow_path_pause(SlowPath* slow) noexcept nogil:
    cdef double began = seconds_now()
    slow_path_unlock(slow)
    while seconds_now() < began + PAUSE_SECONDS:
        pass                        # yielding would give away milliseconds on a busy host
    slow_path_relock(slow)
    return seconds_now() - began


cdef int invariant_broken(PoolState* pool, const char* what) noexcept nogil:
    snprintf(pool.fault, FAULT_BYTES, "broken invariant: %s", what)
    last_failure().pool = pool
    return CORRUPTED


cdef void forget_context(PoolState* pool) noexcept nogil:
    """Its work has ended and its events are gone, so every fence, now and to come, has finished."""
    cdef Lane* lane = &pool.legacy
    set_flag(pool, LOST_CONTEXT, True)
    pool.progress += 1
    while lane != NULL:
        lane.finished = lane.recorded = UINT64_MAX
        lane.mark_count = 0
        lane = lane.next_made
