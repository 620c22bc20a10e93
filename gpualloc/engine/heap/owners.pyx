# Finding the heaps, caches and blocks of the spaces that have memory of their own.


cdef inline Heap* first_heap(PoolState* pool) noexcept nogil:
    return &pool.space.heaps[0]


cdef inline Heap* next_heap(Heap* heap) noexcept nogil:
    if heap.number + 1 < HEAP_COUNT:
        return heap + 1
    return &heap.space.tag.next.heaps[0] if heap.space.tag.next != NULL else NULL


cdef inline Cache* cache_numbered(Lane* lane, size_t number) noexcept nogil:
    """A walk over a lane's caches goes from 0 to its `other_count` inclusive. Any may be NULL."""
    if number == 0:
        return lane.cache
    return lane.other_caches[number - 1] if number <= lane.other_count else NULL


cdef inline Cache* cache_of(Lane* lane, Space* space) noexcept nogil:
    return cache_numbered(lane, space.number)


cdef Block* first_from(Heap* heap, Region* region) noexcept nogil:
    while region == NULL and next_heap(heap) != NULL:
        heap = next_heap(heap)
        region = heap.regions
    return region.edge.after if region != NULL else NULL


cdef Block* first_block(PoolState* pool) noexcept nogil:
    """These walk every block, under the caller's lock."""
    return first_from(first_heap(pool), first_heap(pool).regions)


cdef Block* following_block(PoolState* pool, Block* block) noexcept nogil:
    if block.after.state != EDGE:
        return block.after
    return first_from(block.heap, (<Region*>block.after).next)
