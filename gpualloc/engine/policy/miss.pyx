from posix.unistd cimport usleep

from gpualloc.engine.backing.pages cimport pages_assemble, pages_grow, pages_idle_bytes
from gpualloc.engine.backing.regions cimport regions_drop_unused, regions_unmap_retired
from gpualloc.engine.backing.slabs cimport slab_size, slabs_grow
from gpualloc.engine.heap.ranges cimport heap_settle
from gpualloc.engine.heap.runs cimport Requester, run_find, run_take
from gpualloc.engine.observe.debug cimport debug_drain
from gpualloc.engine.order.fences cimport host_await, lane_poll, lane_publish
from gpualloc.engine.order.lanes cimport lanes_await, lanes_gather
from gpualloc.engine.order.last_users cimport stacks_give_back
from gpualloc.engine.policy.budget cimport budget_note_demand, budget_slack
from gpualloc.engine.policy.trim cimport trim_heap, trim_other_pools, trim_to
from gpualloc.engine.runtime.platform cimport OK, OUT_OF_MEMORY
from gpualloc.engine.runtime.slow_path cimport slow_path_relock, slow_path_unlock
from gpualloc.engine.state cimport EXACT, HEAP_COUNT, LARGE_HEAP, MIB, PAGED, SLAB, SMALL_HEAP, SMALL_LIMIT, Heap
from gpualloc.engine.state cimport PoolState

cdef size_t LEAST_CACHE = 64 * MIB      # pending host memory and idle slabs are let grow to this, or to the demand
cdef size_t WORTH_PASSING = 16 * MIB    # fewer idle bytes would only go back and forth between the heaps


cdef inline Heap* other_heap(PoolState* pool, Heap* heap) noexcept nogil:
    return &pool.heaps[LARGE_HEAP if heap.number == SMALL_HEAP else SMALL_HEAP]


cdef void release_other_heap(SlowPath* slow, Heap* heap, Lane* lane, size_t size) noexcept nogil:
    """Pages of one size cannot move to the heap of another, but can be given back to make up for its growth."""
    cdef PoolState* pool = slow.pool
    cdef Heap* other = other_heap(pool, heap)
    cdef size_t before = pool.counters.reserved_bytes
    if pages_idle_bytes(slow, other, Requester(lane, False)) < WORTH_PASSING:
        return
    cdef size_t idle = pages_idle_bytes(slow, heap, Requester(lane, True))
    if idle >= size:
        return
    lane_publish(slow, lane)
    lane_poll(slow, lane)
    heap_settle(pool, &lane.indexes[other.number])
    trim_heap(slow, other, before - min(before, size - idle))
    pool.repeated_moves += before - pool.counters.reserved_bytes


cdef int grow_within_slack(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester,
                           Block** first) noexcept nogil:
    cdef size_t slack = budget_slack(slow.pool, heap)
    if slow.pool.backing == PAGED:
        return pages_grow(slow, heap, lane, size, requester, slack, first)
    return slabs_grow(slow, heap, size, first) if slab_size(slow, size) <= slack else OUT_OF_MEMORY


cdef int grow(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester, Block** first) noexcept nogil:
    cdef PoolState* pool = slow.pool
    if pool.backing == PAGED:
        release_other_heap(slow, heap, lane, size)
        return pages_assemble(slow, heap, lane, size, requester, first)
    cdef size_t keep = pool.demand - min(size, pool.demand) + max(pool.demand, LEAST_CACHE)
    if pool.backing == SLAB and pool.counters.reserved_bytes > keep:    # or slabs that fit no request would pile up
        lanes_gather(slow, NULL)
        trim_heap(slow, heap, keep)
    return slabs_grow(slow, heap, size, first)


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
    total += pool.heaps[SMALL_HEAP].multi_lane.bytes + pool.heaps[LARGE_HEAP].multi_lane.bytes
    return busiest if total > max(2 * pool.demand, LEAST_CACHE) else NULL


cdef int find_host_visible(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** first) noexcept nogil:
    """The host touches this memory outside any stream, so only what has finished will do."""
    cdef Requester requester = Requester(NULL, False)
    cdef Lane* busiest
    cdef int status = OK
    while status == OK:
        lanes_gather(slow, NULL)
        first[0] = run_find(slow, heap, size, requester)
        if first[0] != NULL:
            return OK
        busiest = lane_to_wait_for(slow.pool)
        if busiest == NULL:
            return grow(slow, heap, lane, size, requester, first)
        status = host_await(slow, busiest, busiest.marks[busiest.oldest_mark].sequence)
    return status


cdef int find_in_stream_order(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** first) noexcept nogil:
    cdef Requester requester = Requester(lane, False)
    cdef int number, status
    lanes_gather(slow, lane)
    for number in range(HEAP_COUNT):
        regions_unmap_retired(slow, &slow.pool.heaps[number])
    first[0] = run_find(slow, heap, size, requester)
    if first[0] != NULL:
        return OK
    status = grow_within_slack(slow, heap, lane, size, requester, first)
    if status != OUT_OF_MEMORY:
        return status
    requester.waits = slow.can_wait
    first[0] = run_find(slow, heap, size, requester)
    return OK if first[0] != NULL else grow(slow, heap, lane, size, requester, first)


cdef int obtain(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef int status
    budget_note_demand(slow.pool, size)
    if slow.pool.reuses_in_order:
        status = find_in_stream_order(slow, heap, lane, size, found)
    else:
        status = find_host_visible(slow, heap, lane, size, found)
    return status or run_take(slow, lane, found[0], size)


cdef int obtain_with_remedies(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef int status = obtain(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY:
        debug_drain(slow, 0)
        status = lanes_await(slow)
        lanes_gather(slow, NULL)
        status = status or obtain(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY:
        status = trim_to(slow, 0) or obtain(slow, heap, lane, size, found)
    while status == OUT_OF_MEMORY and pool.releasing > 0:
        slow_path_unlock(slow)
        usleep(100)
        slow_path_relock(slow)
        status = obtain(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY and stacks_give_back(pool):
        status = obtain_with_remedies(slow, heap, lane, size, found)
    elif status == OUT_OF_MEMORY and slow.device_is_short:
        trim_other_pools(slow)
        status = obtain(slow, heap, lane, size, found)
    return status


cdef int miss_refill(SlowPath* slow, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Heap* heap = &pool.heaps[SMALL_HEAP if size < SMALL_LIMIT else LARGE_HEAP]
    lane.users += 1                 # keeps it from being retired while the lock is released
    cdef int status = obtain_with_remedies(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY and pool.backing != EXACT:   # it may have a part-used page, or smaller pages
        status = obtain(slow, other_heap(pool, heap), lane, size, found)
    if status == OUT_OF_MEMORY and pool.backing == PAGED:   # addresses are reserved before the budget is asked
        regions_drop_unused(slow, heap)
        regions_drop_unused(slow, other_heap(pool, heap))
    if status != OK:
        pool.demand = min(pool.demand, max(pool.counters.live_bytes, pool.counters.reserved_bytes))
    lane.users -= 1
    return status
