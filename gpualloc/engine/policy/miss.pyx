# The one slow path of allocation: ever costlier ways to find memory, in order.

cdef double IDLE_DEVICE_LAG = 40e-6     # seconds in which a device with no work passes an event


cdef inline Heap* heap_for(Space* space, size_t size) noexcept nogil:
    return &space.heaps[heap_number_for(space.pool, size)]


cdef size_t slack_of(PoolState* pool, Heap* heap) noexcept nogil:
    """Without bound once more moves would use up the addresses."""
    return SIZE_MAX if pool.chores.waiting_bytes > pool.cutoffs.retiring_bytes else slack_for(pool, heap)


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


cdef Block* find_finished(SlowPath* slow, Heap* heap, size_t size, Requester requester) noexcept nogil:
    lanes_gather(slow, requester.lane)
    away_sort(slow.pool)
    return find_run(slow, heap, size, requester)


cdef size_t bytes_of_others(PoolState* pool, Space* space, Lane* own) noexcept nogil:
    """The free bytes that are neither ready nor in that lane's cache."""
    cdef size_t total = 0
    cdef int number
    cdef Lane* lane = pool.space.lanes
    cdef Cache* cache
    while lane != NULL:
        cache = cache_of(lane, space) if lane != own else NULL
        for number in range(HEAP_COUNT if cache != NULL else 0):
            total += cache.indexes[number].bytes
        lane = lane.next
    for number in range(HEAP_COUNT):
        total += space.heaps[number].pending.bytes
    return total


cdef bint is_hoarding(PoolState* pool, Lane* lane) noexcept nogil:
    """Memory of no stream comes back only by a fence, which a driver before CUDA 12.5 lacks. The libraries that ask
    for such memory wait for the device whenever they free their own, so they lose nothing if the host does."""
    return pool.order.lacks_fence and lane == &pool.anywhere and pool.counters.reserved_bytes > 2 * pool.paging.demand


cdef int find_with_room(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** first) noexcept nogil:
    """Makes no stream wait. The work that it would wait for may itself be waiting for this stream."""
    cdef Lane* own = lane if lane_reuses_in_order(lane) else NULL
    cdef Requester requester = Requester(own, FOR_NOTHING)
    cdef PoolState* pool = slow.pool
    cdef double patience = IDLE_DEVICE_LAG if pool.space.reuses_in_order else size / PINNED_IN_A_SECOND
    first[0] = find_finished(slow, heap, size, requester)
    if first[0] != NULL:
        return OK
    chores_do(slow)                 # what fails stays queued
    cdef int status = pool.backing.grow(slow, heap, lane, size, requester, slack_of(pool, heap), first)
    if status != OUT_OF_MEMORY:
        return status
    # Others' memory that is about to finish is polled for, but for no longer than getting more would take.
    while patience > 0 and bytes_of_others(pool, heap.space, own) >= size:
        patience -= slow_path_pause(slow)
        first[0] = find_finished(slow, heap, size, requester)
        if first[0] != NULL:
            return OK
    if is_hoarding(pool, lane) and is_quiet(slow, &pool.order.home) and lanes_await(slow) == OK:
        first[0] = find_finished(slow, heap, size, requester)
        if first[0] != NULL:
            return OK
    if patience <= 0 and pool.space.reuses_in_order:
        sharing_note_rivals(slow, lane)
    return pool.backing.assemble(slow, heap, lane, size, requester, first)


cdef int find_behind_waits(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** first) noexcept nogil:
    """For want of room. Single streams come first, since the context may have a kernel that never ends. A peer's
    streams are left to the host to wait for."""
    cdef Requester requester = Requester(lane, FOR_STREAMS)
    cdef int status = OUT_OF_MEMORY, most = FOR_CONTEXT if slow.pool.order.home.next == NULL else FOR_STREAMS
    while status == OUT_OF_MEMORY and requester.waits <= most:
        first[0] = find_run(slow, heap, size, requester)
        status = OK if first[0] != NULL else slow.pool.backing.assemble(slow, heap, lane, size, requester, first)
        requester.waits += 1
    return status


cdef int obtain(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    demand_note(slow.pool, size)
    cdef int status = find_with_room(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY and slow.can_wait and lane_reuses_in_order(lane):
        status = find_behind_waits(slow, heap, lane, size, found)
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
    while status == OUT_OF_MEMORY and slow.pool.chores.flights > 0:     # what they have set apart may come free
        flights_await(slow)
        status = obtain(slow, heap, lane, size, found)
    return status


cdef int obtain_after_waiting(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    debug_drain(slow, 0)
    cdef int status = lanes_await(slow)
    lanes_gather(slow, NULL)
    return status or obtain_at_any_cost(slow, heap, lane, size, found)


cdef int obtain_with_remedies(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Heap* other
    cdef int number
    slow.is_thorough = True
    cdef int status = obtain(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY and not pool.space.reuses_in_order:
        status = lanes_await_streams(slow) or obtain(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY:
        status = obtain_after_waiting(slow, heap, lane, size, found)
    while status == OUT_OF_MEMORY and stacks_give_back(pool):
        status = obtain_after_waiting(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY and slow.device_is_short:
        trim_other_pools(slow)
        status = obtain_at_any_cost(slow, heap, lane, size, found)
    for number in range(0 if pool.space.is_exact else HEAP_COUNT):
        other = &heap.space.heaps[number]
        if status == OUT_OF_MEMORY and other != heap and other.reserved > 0:    # it may have a part-used page or slab
            status = obtain(slow, other, lane, size, found)
    cdef Appeal appeal = Appeal(pool.context.identity, 0, NULL)
    while status == OUT_OF_MEMORY and other_process_gave_way(slow, &appeal):
        status = obtain_at_any_cost(slow, heap, lane, size, found)
    appeal_end(&appeal)
    if status == OUT_OF_MEMORY and slow.device_is_short and pool.budget.headroom == 0:
        slow.hidden_room = pool.backing.probe(slow, size)
        status = obtain_at_any_cost(slow, heap, lane, size, found) if slow.hidden_room > 0 else status
    return status


cdef int miss_refill(SlowPath* slow, Space* space, Lane* lane, size_t size, Block** found) noexcept nogil:
    """Gives an unlisted block of `size` bytes, safe to use on `lane`, which has a cache and a keeper. May release the
    lock."""
    cdef PoolState* pool = slow.pool
    cdef Heap* heap = heap_for(space, size)
    cdef int number, status = obtain(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY and slow.may_spill and pool.away.quick_spills > 0:
        status = spill_quickly(slow, heap, lane, size, found)
    if status == OUT_OF_MEMORY:
        status = obtain_with_remedies(slow, heap, lane, size, found)
    if status != OK:
        demand_refuse(pool, size, status)
        for number in range(HEAP_COUNT):    # addresses are reserved before pages
            regions_drop_unused(slow, &space.heaps[number])
    return status
