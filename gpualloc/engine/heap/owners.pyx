# Finding the heaps and caches of the spaces that have memory of their own.


cdef inline Heap* first_heap(PoolState* pool) noexcept nogil:
    return &pool.space.heaps[0]


cdef inline Heap* next_heap(Heap* heap) noexcept nogil:
    if heap.number + 1 < HEAP_COUNT:
        return heap + 1
    return &heap.space.next_backed.heaps[0] if heap.space.next_backed != NULL else NULL


cdef inline Cache* cache_numbered(Lane* lane, size_t number) noexcept nogil:
    """A walk over a lane's caches goes from 0 to its `other_count` inclusive. Any may be NULL."""
    if number == 0:
        return lane.cache
    return lane.other_caches[number - 1] if number <= lane.other_count else NULL


cdef inline Cache* cache_of(Lane* lane, Space* space) noexcept nogil:
    return cache_numbered(lane, space.number)
