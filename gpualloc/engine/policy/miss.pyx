from posix.unistd cimport usleep

from gpualloc.engine.policy.budget cimport budget_note_demand, budget_slack
from gpualloc.engine.observe.debug cimport debug_drain
from gpualloc.engine.order.fences cimport host_await, lane_poll, lane_publish
from gpualloc.engine.heap.ranges cimport heap_settle
from gpualloc.engine.order.lanes cimport lanes_await, lanes_gather
from gpualloc.engine.order.last_users cimport stacks_give_back
from gpualloc.engine.backing.pages cimport pages_assemble, pages_grow, pages_idle_bytes
from gpualloc.engine.runtime.platform cimport OK, OUT_OF_MEMORY
from gpualloc.engine.backing.regions cimport regions_drop_unused, regions_unmap_retired
from gpualloc.engine.heap.runs cimport Taker, run_find, run_take
from gpualloc.engine.backing.slabs cimport slab_size, slabs_grow
from gpualloc.engine.state cimport EXACT, HEAP_COUNT, LARGE_HEAP, MIB, PAGED, SLAB, SMALL_HEAP, SMALL_LIMIT, Heap
from gpualloc.engine.state cimport PoolState
from gpualloc.engine.policy.trim cimport trim_heap, trim_other_pools, trim_to
from gpualloc.engine.runtime.slow_path cimport visit_relock, visit_unlock

cdef size_t LEAST_CACHE = 64 * MIB      # pending host memory and idle slabs are let grow to this, or to the demand
cdef size_t WORTH_PASSING = 16 * MIB    # fewer idle bytes would only go back and forth between the heaps


cdef inline Heap* other_heap(PoolState* pool, Heap* heap) noexcept nogil:
    return &pool.heaps[LARGE_HEAP if heap.number == SMALL_HEAP else SMALL_HEAP]


cdef void release_other_heap(Visit* visit, Heap* heap, Lane* lane, size_t size) noexcept nogil:
    """Pages of one size cannot move to the heap of another, but can be given back to make up for its growth."""
    cdef PoolState* pool = visit.pool
    cdef Heap* other = other_heap(pool, heap)
    cdef size_t before = pool.counters.reserved_bytes
    if pages_idle_bytes(visit, other, Taker(lane, False)) < WORTH_PASSING:
        return
    cdef size_t idle = pages_idle_bytes(visit, heap, Taker(lane, True))
    if idle >= size:
        return
    lane_publish(visit, lane)
    lane_poll(visit, lane)
    heap_settle(pool, &lane.indexes[other.number])
    trim_heap(visit, other, before - min(before, size - idle))
    pool.churn += before - pool.counters.reserved_bytes


cdef int grow_within_slack(Visit* visit, Heap* heap, Lane* lane, size_t size, Taker taker,
                           Block** first) noexcept nogil:
    cdef size_t slack = budget_slack(visit.pool, heap)
    if visit.pool.backing == PAGED:
        return pages_grow(visit, heap, lane, size, taker, slack, first)
    return slabs_grow(visit, heap, size, first) if slab_size(visit, size) <= slack else OUT_OF_MEMORY


cdef int grow(Visit* visit, Heap* heap, Lane* lane, size_t size, Taker taker, Block** first) noexcept nogil:
    cdef PoolState* pool = visit.pool
    if pool.backing == PAGED:
        release_other_heap(visit, heap, lane, size)
        return pages_assemble(visit, heap, lane, size, taker, first)
    cdef size_t keep = pool.demand - min(size, pool.demand) + max(pool.demand, LEAST_CACHE)
    if pool.backing == SLAB and pool.counters.reserved_bytes > keep:    # or slabs that fit no request would pile up
        lanes_gather(visit, NULL)
        trim_heap(visit, heap, keep)
    return slabs_grow(visit, heap, size, first)


cdef Lane* lane_to_wait_for(PoolState* pool) noexcept nogil:
    """If too much host-visible memory is pending: the lane with most of it."""
    cdef size_t total = 0, most = 0, pending
    cdef Lane* busiest = NULL
    cdef Lane* lane = pool.lanes
    while lane != NULL:
        pending = lane.indexes[SMALL_HEAP].bytes + lane.indexes[LARGE_HEAP].bytes
        if lane.mark_count > 0:
            total += pending
            if busiest == NULL or pending > most:
                busiest, most = lane, pending
        lane = lane.next
    total += pool.heaps[SMALL_HEAP].tangled.bytes + pool.heaps[LARGE_HEAP].tangled.bytes
    return busiest if total > max(2 * pool.demand, LEAST_CACHE) else NULL


cdef int find_host_visible(Visit* visit, Heap* heap, Lane* lane, size_t size, Block** first) noexcept nogil:
    """The host touches this memory outside any stream, so only what has finished will do."""
    cdef Taker taker = Taker(NULL, False)
    cdef Lane* busiest
    cdef int status = OK
    while status == OK:
        lanes_gather(visit, NULL)
        first[0] = run_find(visit, heap, size, taker)
        if first[0] != NULL:
            return OK
        busiest = lane_to_wait_for(visit.pool)
        if busiest == NULL:
            return grow(visit, heap, lane, size, taker, first)
        status = host_await(visit, busiest, busiest.marks[busiest.oldest_mark].sequence)
    return status


cdef int find_in_stream_order(Visit* visit, Heap* heap, Lane* lane, size_t size, Block** first) noexcept nogil:
    cdef Taker taker = Taker(lane, False)
    cdef int number, status
    lanes_gather(visit, lane)
    for number in range(HEAP_COUNT):
        regions_unmap_retired(visit, &visit.pool.heaps[number])
    first[0] = run_find(visit, heap, size, taker)
    if first[0] != NULL:
        return OK
    status = grow_within_slack(visit, heap, lane, size, taker, first)
    if status != OUT_OF_MEMORY:
        return status
    taker.waits = visit.can_wait
    first[0] = run_find(visit, heap, size, taker)
    return OK if first[0] != NULL else grow(visit, heap, lane, size, taker, first)


cdef int obtain(Visit* visit, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef int status
    budget_note_demand(visit.pool, size)
    if visit.pool.reuses_in_order:
        status = find_in_stream_order(visit, heap, lane, size, found)
    else:
        status = find_host_visible(visit, heap, lane, size, found)
    return status or run_take(visit, lane, found[0], size)


cdef int obtain_with_remedies(Visit* visit, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef PoolState* pool = visit.pool
    cdef int status = obtain(visit, heap, lane, size, found)
    if status == OUT_OF_MEMORY:
        debug_drain(visit, 0)
        status = lanes_await(visit)
        lanes_gather(visit, NULL)
        status = status or obtain(visit, heap, lane, size, found)
    if status == OUT_OF_MEMORY:
        status = trim_to(visit, 0) or obtain(visit, heap, lane, size, found)
    while status == OUT_OF_MEMORY and pool.releasing > 0:
        visit_unlock(visit)
        usleep(100)
        visit_relock(visit)
        status = obtain(visit, heap, lane, size, found)
    if status == OUT_OF_MEMORY and stacks_give_back(pool):
        status = obtain_with_remedies(visit, heap, lane, size, found)
    elif status == OUT_OF_MEMORY and visit.device_is_short:
        trim_other_pools(visit)
        status = obtain(visit, heap, lane, size, found)
    return status


cdef int miss_refill(Visit* visit, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef PoolState* pool = visit.pool
    cdef Heap* heap = &pool.heaps[SMALL_HEAP if size < SMALL_LIMIT else LARGE_HEAP]
    lane.users += 1                 # keeps it from being retired while the lock is released
    cdef int status = obtain_with_remedies(visit, heap, lane, size, found)
    if status == OUT_OF_MEMORY and pool.backing != EXACT:   # it may have a part-used page, or smaller pages
        status = obtain(visit, other_heap(pool, heap), lane, size, found)
    if status == OUT_OF_MEMORY and pool.backing == PAGED:   # addresses are reserved before the budget is asked
        regions_drop_unused(visit, heap)
        regions_drop_unused(visit, other_heap(pool, heap))
    if status != OK:
        pool.demand = min(pool.demand, max(pool.counters.live_bytes, pool.counters.reserved_bytes))
    lane.users -= 1
    return status
