from libc.stdint cimport UINT64_MAX
from libc.stdlib cimport calloc, free

from gpualloc._driver cimport DEVICE_MEMORY
from gpualloc.engine.heap.ranges cimport heap_settle
from gpualloc.engine.heap.table cimport table_init, table_remove
from gpualloc.engine.order.awake cimport lane_unequip, lane_wake
from gpualloc.engine.order.fences cimport lane_finish
from gpualloc.engine.state cimport ALIGNMENT, BORROWED, EXACT, HEAP_COUNT, PAGED, SLAB, SMALL_LIMIT, Lane


cdef void space_init(Space* space, Backing backing, MemoryKind kind) noexcept nogil:
    cdef int number
    space.backing = backing
    space.reuses_in_order = kind == DEVICE_MEMORY
    space.rounding = 0 if backing == EXACT else ALIGNMENT - 1
    space.bin_limit = SMALL_LIMIT if space.reuses_in_order and (backing == PAGED or backing == SLAB) else 0
    table_init(&space.free_by_size)
    for number in range(HEAP_COUNT):
        space.heaps[number].number = number
        space.heaps[number].space = space


cdef Space* space_open(PoolState* pool) noexcept nogil:
    cdef Space* space = <Space*>calloc(1, sizeof(Space))
    if space == NULL:
        return NULL
    space_init(space, BORROWED, pool.kind)
    space.previous = &pool.space
    space.next = pool.space.next
    pool.space.next = space
    if space.next != NULL:
        space.next.previous = space
    return space


cdef void space_return_ranges(PoolState* pool, Space* space) noexcept nogil:
    """Every lane finishes before any range is listed anew, or a range could be lent to this space again."""
    cdef Lane* lane = space.lanes
    cdef int number
    while lane != NULL:
        lane_finish(lane, UINT64_MAX)
        lane = lane.next
    for number in range(HEAP_COUNT):
        heap_settle(pool, &space.heaps[number].pending)
        lane = space.lanes
        while lane != NULL:
            if lane.cache != NULL:
                heap_settle(pool, &lane.cache.indexes[number])
            lane = lane.next


cdef void space_close(PoolState* pool, Space* space) noexcept nogil:
    """Live blocks may still name its lanes, so those pass to the default space, which retires them in time."""
    cdef Lane* lane
    space_return_ranges(pool, space)
    while space.lanes != NULL:
        lane = space.lanes
        space.lanes = lane.next
        if lane.pins == 0:
            lane_unequip(lane)
        lane.is_awake = False
        lane.space = &pool.space
        lane_wake(lane)
    table_remove(&pool.spaces_by_key, &space.by_key)
    space.previous.next = space.next
    if space.next != NULL:
        space.next.previous = space.previous
    free(space)
