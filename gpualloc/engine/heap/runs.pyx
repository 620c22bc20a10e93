# Runs: neighbouring free ranges with different fences, which one request may take together.
#
# No index lists runs, so they are found by a sweep, which is cut short to keep a miss's time flat. Finding no run
# therefore does not mean that there is none, and a measured length is a lower bound.


cdef inline Block* block_at(Block* block, uintptr_t address) noexcept nogil:
    """Walks down from `block` to the one that has `address`."""
    while block.address > address:
        block = block.before
    return block


cdef inline bint range_suits(Block* block, Requester requester) noexcept nogil:
    return block.state == FREE and fences_allow(block, requester)


cdef size_t run_below(Block* following, Requester requester, size_t enough, size_t looks) noexcept nogil:
    """Each stops once it has `enough` bytes, or has looked at `looks` ranges."""
    cdef size_t size = 0
    while size < enough and looks > 0 and range_suits(following.before, requester):
        following = following.before
        size += following.size
        looks -= 1
    return size


cdef size_t run_from(Block* first, Requester requester, size_t enough, size_t looks) noexcept nogil:
    cdef size_t size = 0
    while size < enough and looks > 0 and range_suits(first, requester):
        size += first.size
        first = first.after
        looks -= 1
    return size


cdef Block* exact_find(Space* space, size_t size, Requester requester, size_t looks) noexcept nogil:
    """Handing a block out leaves it in the table, which spares that path a test. It is taken off here instead."""
    cdef Link* link = table_find(&space.free_by_size, size)
    cdef Link* following
    cdef Block* block
    while link != NULL and looks > 0:
        block = (<Block*>link - 1).after    # the link follows its region's edge
        if range_suits(block, requester) and (requester.waits or block.uses == NULL):
            return block
        following = table_find_next(link)
        if block.state == FREE:
            looks -= 1
        else:
            table_remove(&space.free_by_size, link)
        link = following
    return NULL


cdef Block* find_in(Index* index, size_t size, Requester requester, size_t looks) noexcept nogil:
    cdef Block* block = index_find(index, size, looks)
    if block == NULL or range_suits(block, requester):
        return block
    block = index_first(index, class_of(size))
    while block != NULL and looks > 0 and not (block.size >= size and range_suits(block, requester)):
        block = index_following(block)
        looks -= 1
    return block if looks > 0 else NULL


cdef inline Index* index_of(Lane* lane, Heap* heap) noexcept nogil:
    cdef Cache* cache = cache_of(lane, heap.space) if lane != NULL else NULL
    return &cache.indexes[heap.number] if cache != NULL else NULL


cdef Block* find_single(Heap* heap, size_t size, Requester requester, size_t looks) noexcept nogil:
    cdef Block* best = find_in(&heap.ready, size, requester, looks)
    cdef Lane* lane = heap.space.pool.space.lanes if requester.waits == FOR_CONTEXT else NULL
    if index_of(requester.lane, heap) != NULL:
        best = tighter(best, find_in(index_of(requester.lane, heap), size, requester, looks))
    while lane != NULL:
        if index_of(lane, heap) != NULL and lane != requester.lane:
            best = tighter(best, find_in(index_of(lane, heap), size, requester, looks))
        lane = lane.next
    return tighter(best, find_in(&heap.pending, size, requester, looks))


cdef bint may_have_runs(Heap* heap, size_t size, Requester requester) noexcept nogil:
    """Spares the sweep where one index holds all that suits, as it does in a program with one stream."""
    cdef size_t total = heap.ready.bytes, most = heap.ready.bytes, own = 0
    cdef Lane* lane = heap.space.pool.space.lanes if requester.waits == FOR_CONTEXT else NULL
    if index_of(requester.lane, heap) != NULL:
        own = index_of(requester.lane, heap).bytes
    while lane != NULL:
        if index_of(lane, heap) != NULL and lane != requester.lane:
            total += index_of(lane, heap).bytes
            most = max(most, index_of(lane, heap).bytes)
        lane = lane.next
    total += own + heap.pending.bytes
    return total >= size and total > max(most, own)


cdef Block* run_find(SlowPath* slow, Heap* heap, size_t size, Requester requester) noexcept nogil:
    """The first range of a run that holds `size`. A single range is preferred, since it has fewer fences."""
    cdef size_t sweep = sweep_of(slow), looks = 0, best_size = 0, below, found_size
    if heap.space.is_exact:
        return exact_find(heap.space, size, requester, SIZE_MAX)
    cdef Block* best = find_single(heap, size, requester, sweep)
    if best != NULL or not may_have_runs(heap, size, requester):
        return best

    # A short run has a range that is a fair part of it, so a quick search starts at those. A thorough one looks at
    # every range, and measures each run once: from its first range in this space.
    cdef Cursor cursor
    cdef Block* block = cursor_start(&cursor, heap, 0 if slow.is_thorough else size // 8)
    while block != NULL and looks < sweep:
        if range_suits(block, requester) and not (slow.is_thorough and follows_in_sweep(block, requester)):
            below = run_below(block, requester, SIZE_MAX, sweep)
            found_size = below + run_from(block, requester, SIZE_MAX, sweep)
            if found_size >= size and (best == NULL or found_size < best_size):
                best, best_size = block_at(block, block.address - below), found_size
        looks += 1
        block = cursor_advance(&cursor)
    return best


cdef bint follows_in_sweep(Block* block, Requester requester) noexcept nogil:
    """Whether the range before it is of the same run, and one that the cursor visits: a graph's own is not."""
    cdef Lane* lane = block.before.lane
    return range_suits(block.before, requester) and (lane == NULL or not lane.is_graph)


cdef int run_await(SlowPath* slow, Lane* lane, Block* first, uintptr_t end) noexcept nogil:
    """On the GPU. Also checks what every search and plan promises: that the ranges are free, and that `lane` can wait
    for them."""
    cdef int status = OK
    while status == OK:
        if not range_suits(first, Requester(lane, FOR_CONTEXT if slow.can_wait else FOR_NOTHING)):
            return invariant_broken(slow.pool, "a request was about to get addresses that are not free for it")
        status = fences_await(slow, lane, first)
        if first.address + first.size >= end:
            break
        first = first.after
    return status


cdef size_t run_carving_fences(Block* first, uintptr_t end) noexcept nogil:
    cdef Block* last = first
    while last.address + last.size < end:
        last = last.after
    return fences_count(first.uses) + fences_count(last.uses)


cdef Block* run_carve(PoolState* pool, Block* first, uintptr_t address, size_t size) noexcept nogil:
    """Makes one unlisted block, with no fences, of that part of a run or a hole. `first` has `address`, and keeps what
    lies below it. Needs two reserved splits, and as many fences as `run_carving_fences` says."""
    cdef Block* last = first
    cdef Index* index = first.index
    index_remove(first)
    if first.address < address:
        last = heap_split(pool, first, address - first.address)
        index_insert(index, first)
        first = last
    while last.address + last.size < address + size:
        last = last.after
        index = last.index
        index_remove(last)
    if last.address + last.size > address + size:
        index_insert(index, heap_split(pool, last, address + size - last.address))
    range_clear_fences(pool, first)
    while first.size < size:
        range_clear_fences(pool, first.after)
        block_join_next(pool, first)
    return first


cdef int run_take(SlowPath* slow, Lane* lane, Block* first, size_t size) noexcept nogil:
    """Awaits, then carves."""
    cdef int status = run_await(slow, lane, first, first.address + size)
    if status != OK:
        return status
    if not heap_reserve_splits(slow.pool, 1, run_carving_fences(first, first.address + size)):
        return OUT_OF_HOST_MEMORY
    run_carve(slow.pool, first, first.address, size)
    return OK
