# Passing idle memory between streams that never pause.
#
# A lane's free range merges with every later free beside it, and takes on its stamp. On a busy stream it would never
# finish, and each stream would come to keep its own peak. So once the pool has had to grow beside another stream's
# idle memory, the lanes give up their long ranges from time to time, to the pending ones, which do not merge. A lane
# may still take its own back from there. One round must finish before the next begins: while the GPU is far behind,
# more rounds would only cut up the memory.

cdef size_t SHORTEST_SHARED = SMALL_LIMIT
cdef size_t POLLS_A_TURNOVER = 32   # while as many bytes are freed as the pool has reserved


cdef bint lanes_set_aside(PoolState* pool, Lane* spared) noexcept nogil:
    """False if no lane had a long range."""
    cdef Lane* lane = pool.space.lanes
    cdef bint has_any = False
    cdef size_t position
    cdef int number
    cdef Cache* cache
    cdef Block* block
    while lane != NULL:
        for position in range(lane.other_count + 1 if lane != spared else 0):
            cache = cache_numbered(lane, position)
            for number in range(HEAP_COUNT if cache != NULL else 0):
                block = index_first(&cache.indexes[number], class_of(SHORTEST_SHARED))
                while block != NULL:
                    index_remove(block)
                    index_insert(&block.heap.pending, block)
                    block = index_first(&cache.indexes[number], class_of(SHORTEST_SHARED))
                    has_any = True
        lane = lane.next
    pool.order.progress += 1        # some may have finished already
    return has_any


cdef void sharing_begin_round(SlowPath* slow, Lane* spared) noexcept nogil:
    cdef Order* order = &slow.pool.order
    if order.shared_at <= order.finished and lanes_set_aside(slow.pool, spared):
        order.shared_at = order.clock
        order_fence(slow, order.shared_at)


cdef void sharing_note_rivals(SlowPath* slow, Lane* lane) noexcept nogil:
    """For a request that makes the pool grow, although other streams' unfinished memory would hold it."""
    set_flag(slow.pool, STREAMS_COMPETE, True)
    sharing_begin_round(slow, lane)


cdef inline bint sharing_is_due(PoolState* pool) noexcept nogil:
    return pool.order.freed_since_poll * POLLS_A_TURNOVER > pool.counters.reserved_bytes


cdef inline void sharing_note_free(PoolState* pool, Block* block) noexcept nogil:
    if pool.flags & STREAMS_COMPETE and block.size >= SHORTEST_SHARED:
        pool.order.freed_since_poll += block.size


cdef void sharing_continue(SlowPath* slow, Lane* lane) noexcept nogil:
    """After a free on `lane`, which keeps what it has: it is the one that is known to be at work."""
    slow.pool.order.freed_since_poll = 0
    order_fence(slow, slow.pool.order.shared_at)
    order_poll(slow)
    sharing_begin_round(slow, lane)
    heaps_settle_pending(slow.pool)


cdef Block* take_set_aside(PoolState* pool, Heap* heap, Lane* lane, size_t size) noexcept nogil:
    """For a hit: one of the lane's own pending ranges, or NULL."""
    cdef Block* block = find_in(&heap.pending, size, Requester(lane, FOR_NOTHING), pool.cutoffs.quick_look)
    if block == NULL or block.uses != NULL or pool.blocks.spare == NULL:
        return NULL
    heap_take(pool, block, size)
    return block
