# The one slow path of allocation: ever costlier ways to find memory, in order.

cdef size_t LEAST_CACHE = 64 * MIB      # pending host memory and idle slabs are let grow to this, or to the demand
cdef double PINNED_IN_A_SECOND = 3e9    # bytes, roughly


cdef inline Heap* heap_for(Space* space, size_t size) noexcept nogil:
    return &space.heaps[heap_number_for(space.pool, size)]


cdef int grow_within_slack(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester,
                           Block** first) noexcept nogil:
    cdef size_t slack = slack_for(slow.pool, heap)
    if slow.pool.space.backing == PAGED:
        return paging_grow(slow, heap, lane, size, requester, slack, first)
    return slabs_grow(slow, heap, size, first) if slab_size(slow, size) <= slack else OUT_OF_MEMORY


cdef int grow(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester, Block** first) noexcept nogil:
    cdef PoolState* pool = slow.pool
    if pool.space.backing == PAGED:
        return paging_assemble(slow, heap, lane, size, requester, first)
    cdef size_t keep = pool.paging.demand - min(size, pool.paging.demand) + max(pool.paging.demand, LEAST_CACHE)
    if pool.space.backing == SLAB and pool.counters.reserved_bytes > keep:  # or slabs that fit nothing would pile up
        lanes_gather(slow, NULL)
        trim_heap(slow, heap, keep)
    return slabs_grow(slow, heap, size, first)


cdef size_t count_pending(PoolState* pool, Space* space, Lane** busiest) noexcept nogil:
    """Also finds the lane with most of it, among those that can be waited for."""
    cdef size_t total = 0, most = 0, pending
    cdef int number
    cdef Lane* lane = pool.space.lanes
    busiest[0] = NULL
    while lane != NULL:
        if lane.mark_count > 0:
            pending = 0
            for number in range(HEAP_COUNT if cache_of(lane, space) != NULL else 0):
                pending += cache_of(lane, space).indexes[number].bytes
            total += pending
            if busiest[0] == NULL or pending > most:
                busiest[0], most = lane, pending
        lane = lane.next
    for number in range(HEAP_COUNT):
        total += space.heaps[number].pending.bytes
    return total


cdef int find_host_visible(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** first) noexcept nogil:
    """The host touches this memory outside any stream, so only what has finished will do.

    Pinning or moving a page takes ten times as long as copying it. So a paged pool with no slack left first waits for
    pending memory, but only as long as the pinning would take: the copy may be queued behind long kernels.
    """
    cdef PoolState* pool = slow.pool
    cdef Requester requester = Requester(NULL, False)
    cdef size_t pending
    cdef double patience = size / PINNED_IN_A_SECOND if pool.space.backing == PAGED else 0
    cdef Lane* busiest
    cdef int status = OK
    while status == OK:
        lanes_gather(slow, NULL)
        first[0] = find_run(slow, heap, size, requester)
        if first[0] != NULL:
            return OK
        pending = count_pending(pool, heap.space, &busiest)
        if busiest != NULL and pending > max(2 * pool.paging.demand, LEAST_CACHE):
            status = host_await(slow, busiest, busiest.marks[busiest.oldest_mark].sequence)
        elif busiest != NULL and patience > 0 and slack_for(pool, heap) < size:
            patience -= slow_path_pause(slow)
        else:
            break
    if status != OK:
        return status
    if pool.space.backing == PAGED:
        status = grow_within_slack(slow, heap, lane, size, requester, first)
        if status != OUT_OF_MEMORY:
            return status
    return grow(slow, heap, lane, size, requester, first)


cdef Block* find_run(SlowPath* slow, Heap* heap, size_t size, Requester requester) noexcept nogil:
    """In the heaps that a hit looks at, and in the same order."""
    cdef Heap* heaps = heap.space.heaps
    cdef Block* first = NULL
    if may_be_huge(slow.pool, size):
        first = run_find(slow, &heaps[<int>HUGE_HEAP], size, requester)
    if first == NULL:
        first = run_find(slow, heap, size, requester)
    if first == NULL and heap.number == LARGE_HEAP:
        first = run_find(slow, &heaps[<int>MEDIUM_HEAP], size, requester)
    return first


cdef int find_in_stream_order(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** first) noexcept nogil:
    cdef Requester requester = Requester(lane, False)
    cdef int status
    lanes_gather(slow, lane)
    away_sort(slow)
    regions_unmap_retired(slow)
    first[0] = find_run(slow, heap, size, requester)
    if first[0] != NULL:
        return OK
    status = grow_within_slack(slow, heap, lane, size, requester, first)
    if status != OUT_OF_MEMORY:
        return status
    requester.waits = slow.can_wait
    first[0] = find_run(slow, heap, size, requester)
    return OK if first[0] != NULL else grow(slow, heap, lane, size, requester, first)


cdef int obtain(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef int status
    demand_note(slow.pool, size)
    if slow.pool.space.reuses_in_order:
        status = find_in_stream_order(slow, heap, lane, size, found)
    else:
        status = find_host_visible(slow, heap, lane, size, found)
    return status or run_take(slow, lane, found[0], size)


cdef int obtain_after_trim(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    """Only if that would help, and only as much as it takes: the program would map it all again."""
    cdef PoolState* pool = slow.pool
    cdef size_t releasable = trim_foresee(pool).releasable
    cdef int status = OUT_OF_MEMORY
    if not slow.lacks_addresses:
        if releasable == 0 or budget_allows(slow, size, releasable) == OUT_OF_MEMORY:
            return OUT_OF_MEMORY
        status = trim_finished(slow, surplus(pool.counters.reserved_bytes, size))
        status = status or obtain(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY:
        status = trim_to(slow, 0) or obtain(slow, heap, lane, size, found)
    return status


cdef int obtain_at_any_cost(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef int status = obtain(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY:
        status = obtain_after_trim(slow, heap, lane, size, found)
    while status == OUT_OF_MEMORY and slow.pool.releasing > 0:
        slow_path_nap(slow)
        status = obtain(slow, heap, lane, size, found)
    return status


cdef int obtain_after_waiting(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    debug_drain(slow, 0)
    cdef int status = lanes_await(slow)
    lanes_gather(slow, NULL)
    return status or away_sort(slow) or obtain_at_any_cost(slow, heap, lane, size, found)


cdef int obtain_with_remedies(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Heap* other
    cdef int number
    slow.is_thorough = True
    cdef int status = obtain(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY:
        status = obtain_after_waiting(slow, heap, lane, size, found)
    while status == OUT_OF_MEMORY and stacks_give_back(pool):
        status = obtain_after_waiting(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY and slow.device_is_short:
        trim_other_pools(slow)
        status = obtain_at_any_cost(slow, heap, lane, size, found)
    for number in range(HEAP_COUNT if pool.space.backing != EXACT else 0):
        other = &heap.space.heaps[number]
        if status == OUT_OF_MEMORY and other != heap and other.reserved > 0:    # it may have a part-used page or slab
            status = obtain(slow, other, lane, size, found)
    if status == OUT_OF_MEMORY and slow.device_is_short and pool.headroom == 0:
        slow.asks_driver = True
        status = obtain_at_any_cost(slow, heap, lane, size, found)
    return status


cdef int miss_refill(SlowPath* slow, Space* space, Lane* lane, size_t size, Block** found) noexcept nogil:
    """Gives an unlisted block of `size` bytes, safe to use on `lane`, which has a cache and is pinned. May release the
    lock."""
    cdef PoolState* pool = slow.pool
    cdef Heap* heap = heap_for(space, size)
    cdef int number, status = obtain(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY:
        status = obtain_with_remedies(slow, heap, lane, size, found)
    if status != OK:
        demand_refuse(pool, size, status)
        for number in range(HEAP_COUNT if space.backing == PAGED else 0):   # addresses are reserved before pages
            regions_drop_unused(slow, &space.heaps[number])
    return status
