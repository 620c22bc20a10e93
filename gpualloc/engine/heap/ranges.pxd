# Splitting and merging. A free range is listed by who may still use it: nobody (ready), one lane (its cache), or more
# (pending). Neighbours in one index are always merged, except pending ones; others are joined only when a request
# needs both, so that streams do not come to wait for each other by accident.

cdef void heap_list_by_size(Block* block) noexcept nogil    # for the exact backing, when a block becomes free


cdef inline int heap_number_for(PoolState* pool, size_t size) noexcept nogil:
    """The heap that a block of this size can always use."""
    return (size >= SMALL_LIMIT) + (size >= pool.paging.least_large)


cdef inline bint may_be_huge(PoolState* pool, size_t size) noexcept nogil:
    """Then the huge heap is searched first, which leaves the large one to the blocks that can use no other."""
    return size >= pool.paging.least_huge


cdef inline Block* block_split(PoolState* pool, Block* block, size_t size) noexcept nogil:
    """Cuts an unlisted block after `size` bytes, and returns the rest, which has none of its uses."""
    cdef Block* rest = <Block*>store_take(&pool.blocks)
    rest.address = block.address + size
    rest.size = block.size - size
    rest.state = block.state
    rest.index = NULL
    rest.lane = block.lane
    rest.freed_at = block.freed_at
    rest.uses = NULL
    rest.owner = pool
    rest.heap = block.heap
    rest.before = block
    rest.after = block.after
    block.after.before = rest
    block.after = rest
    block.size = size
    return rest


cdef inline void block_join_next(PoolState* pool, Block* block) noexcept nogil:
    """Both are unlisted, and the second one's fences have been dealt with."""
    cdef Block* joined = block.after
    block.size += joined.size
    block.after = joined.after
    joined.after.before = block
    joined.state = SPARE
    store_give(&pool.blocks, joined)


cdef inline Block* heap_merge_into(PoolState* pool, Index* index, Block* block) noexcept nogil:
    """Lists a range, merged with its neighbours in `index`, all of which have one lane or none, and no uses."""
    if block.after.index == index:
        block.freed_at = max(block.freed_at, block.after.freed_at)
        index_remove(block.after)
        block_join_next(pool, block)
    if block.before.index == index:
        block = block.before
        block.freed_at = max(block.freed_at, block.after.freed_at)
        index_remove(block)
        block_join_next(pool, block)
    index_insert(index, block)
    return block


cdef inline void heap_release(PoolState* pool, Lane* lane, Block* block) noexcept nogil:
    """For a block of `lane`, which has a cache, with no uses.

    It takes along a narrow ready range on either side. Left in another index, that would stay a gap for good.
    """
    cdef Index* ready = &block.heap.ready
    if unlikely(block.after.index == ready) and block.after.size < NARROW_GAP:
        index_remove(block.after)
        block_join_next(pool, block)
    if unlikely(block.before.index == ready) and block.before.size < NARROW_GAP:
        block = block.before
        block.lane, block.freed_at = lane, block.after.freed_at
        index_remove(block)
        block_join_next(pool, block)
    block.state = FREE
    heap_merge_into(pool, &lane.cache.indexes[block.heap.number], block)


cdef inline void heap_take(PoolState* pool, Block* block, size_t size) noexcept nogil:
    """Unlists the front of a range that has no uses. Needs a reserved node."""
    cdef Index* index = block.index
    index_remove(block)
    if block.size > size:
        index_insert(index, block_split(pool, block, size))
