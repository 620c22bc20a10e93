# How much a pool may reserve under its limit and on its device, and the count of what it has.

cdef size_t END_OF_CARD = 512 * MIB             # enough for the handles and plans of cuBLAS, cuFFT and NCCL
cdef size_t LEAST_CARD = 4 * END_OF_CARD        # a smaller card is a simulated one, and could not spare it


cdef inline size_t most_possible(PoolState* pool) noexcept nogil:
    return min(pool.budget.limit, pool.budget.capacity)


cdef inline size_t live_on_card(PoolState* pool) noexcept nogil:
    """A little too low, since a page that is away need not be full."""
    return surplus(pool.counters.live_bytes, pool.away.bytes)


cdef inline size_t budget_short_of_end(PoolState* pool) noexcept nogil:
    """How far the pool may grow by memory that will lie idle."""
    return surplus(pool.idling.ceiling, pool.counters.reserved_bytes)


cdef int device_room(SlowPath* slow, size_t released, size_t* room) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Context* context = &pool.context
    cdef size_t free_bytes = 0, total_bytes
    if pool.kind != DEVICE_MEMORY:
        room[0] = surplus(pool.budget.capacity + released, pool.counters.reserved_bytes)
        return OK
    cdef int status = driver_status(context.driver.memory_info(context, &free_bytes, &total_bytes), "cuMemGetInfo")
    cdef size_t kept_free = max(pool.budget.headroom, context.unusable_bytes)
    room[0] = surplus(free_bytes + released, kept_free)
    pool.budget.available = surplus(free_bytes + pool.counters.reserved_bytes, kept_free)
    if status == OK and pool.idling.spares_end_of_card and pool.budget.capacity >= LEAST_CARD:
        pool.idling.ceiling = surplus(free_bytes + pool.counters.reserved_bytes, END_OF_CARD)
        budget_watch_limit(pool)
    return status


cdef int budget_room(SlowPath* slow, size_t released, size_t* room) noexcept nogil:
    """What the limit and the device would allow once `released` bytes had been given back."""
    cdef int status = device_room(slow, released, room)
    room[0] = min(room[0], surplus(slow.pool.budget.limit, slow.pool.counters.reserved_bytes - released))
    return status


cdef int budget_allows(SlowPath* slow, size_t nbytes, size_t released) noexcept nogil:
    """OK, or OUT_OF_MEMORY."""
    cdef size_t room = SIZE_MAX
    if slow.pool.counters.reserved_bytes - released + nbytes > slow.pool.budget.limit:
        return OUT_OF_MEMORY
    cdef int status = device_room(slow, released, &room) if nbytes > 0 else OK
    if status == OK and nbytes > room and surplus(nbytes, released) > slow.hidden_room:
        slow.device_is_short = True
        return OUT_OF_MEMORY
    return status


cdef void count_reserved(Counters* counters, size_t change) noexcept nogil:
    counters.reserved_bytes += change


cdef void change_heap(Heap* heap, size_t change) noexcept nogil:
    heap.reserved += change
    count_reserved(&heap.space.tag.counters, change)


cdef void budget_reserve(PoolState* pool, Heap* heap, size_t nbytes) noexcept nogil:
    change_heap(heap, nbytes)
    count_reserved(&pool.counters, nbytes)
    budget_watch_limit(pool)


cdef void budget_release(PoolState* pool, Heap* heap, size_t nbytes) noexcept nogil:
    budget_reserve(pool, heap, -nbytes)


cdef void budget_pass(Heap* giver, Heap* taker, size_t nbytes) noexcept nogil:
    change_heap(giver, -nbytes)
    change_heap(taker, nbytes)


cdef void budget_watch_limit(PoolState* pool) noexcept nogil:
    set_flag(pool, OVER_LIMIT, pool.counters.reserved_bytes > pool.budget.limit)
    set_flag(pool, CROWDS_CARD, pool.counters.reserved_bytes > pool.idling.ceiling)
