from gpualloc._driver cimport DEVICE_MEMORY
from gpualloc.engine.observe.debug cimport debug_drain
from gpualloc.engine.runtime.failure cimport driver_status
from gpualloc.engine.order.lanes cimport lanes_await, lanes_gather
from gpualloc.engine.order.last_users cimport stacks_give_back
from gpualloc.engine.backing.pages cimport pages_release
from gpualloc.engine.runtime.platform cimport CONTEXT_LOST, FORKED, OK
from gpualloc.engine.backing.regions cimport regions_drop_unused
from gpualloc.engine.runtime.registry cimport pools_compete, registry_next
from gpualloc.engine.backing.slabs cimport slabs_release
from gpualloc.engine.state cimport LARGE_HEAP, PAGED, SMALL_HEAP
from gpualloc.engine.runtime.slow_path cimport visit_begin, visit_end, visit_relock, visit_unlock


cdef int trim_heap(Visit* visit, Heap* heap, size_t keep) noexcept nogil:
    if visit.pool.backing != PAGED:
        return slabs_release(visit, heap, keep)
    return pages_release(visit, heap, keep) or regions_drop_unused(visit, heap)


cdef int trim_finished(Visit* visit, size_t keep) noexcept nogil:
    cdef Heap* heaps = visit.pool.heaps
    lanes_gather(visit, NULL)
    return trim_heap(visit, &heaps[LARGE_HEAP], keep) or trim_heap(visit, &heaps[SMALL_HEAP], keep)


cdef int trim_to(Visit* visit, size_t keep) noexcept nogil:
    cdef PoolState* pool = visit.pool
    debug_drain(visit, 0)           # what it finds is printed, and kept for `check`
    cdef int status = trim_finished(visit, keep)
    if status == OK and pool.counters.reserved_bytes > keep:
        status = lanes_await(visit) or trim_finished(visit, keep)
    pool.demand = pool.counters.live_bytes
    pool.churn = 0
    return status


cdef int trim_to_budget(Visit* visit) noexcept nogil:
    cdef PoolState* pool = visit.pool
    cdef size_t keep = pool.limit, reserved = pool.counters.reserved_bytes, free_bytes = 0, total_bytes
    cdef int status = OK
    if pool.headroom > 0 and pool.kind == DEVICE_MEMORY:
        status = driver_status(pool.context.driver.memory_info(&pool.context, &free_bytes, &total_bytes),
                               "cuMemGetInfo")
        keep = min(keep, reserved + free_bytes - min(pool.headroom, reserved + free_bytes))
    if status == OK and reserved > keep:
        status = trim_to(visit, keep)
    if status == OK and pool.counters.reserved_bytes > keep and stacks_give_back(pool):
        status = trim_to(visit, keep)
    return status


cdef int trim_with(PoolState* pool, size_t keep, bint takes_stacks, size_t* released) noexcept nogil:
    cdef Visit visit
    cdef int status = visit_begin(&visit, pool)
    released[0] = 0
    if status == FORKED:
        return OK
    cdef size_t before = pool.counters.reserved_bytes
    if takes_stacks:
        stacks_give_back(pool)
    if status == OK or status == CONTEXT_LOST:
        status = trim_to(&visit, keep)
    released[0] = before - min(before, pool.counters.reserved_bytes)
    visit_end(&visit)
    return status


cdef int pool_trim(PoolState* pool, size_t keep, size_t* released) noexcept nogil:
    return trim_with(pool, keep, False, released)


cdef void trim_other_pools(Visit* visit) noexcept nogil:
    cdef size_t released
    visit_unlock(visit)
    cdef PoolState* other = registry_next(NULL)
    while other != NULL:
        if other != visit.pool and pools_compete(other, visit.pool):
            trim_with(other, 0, True, &released)
        other = registry_next(other)
    visit_relock(visit)
