from gpualloc.engine.heap.store cimport store_give, store_reserve
from gpualloc.engine.order.fences cimport fences_add
from gpualloc.engine.order.lanes cimport lane_before_capture, lane_resolve, lane_seal
from gpualloc.engine.runtime.platform cimport OK, OUT_OF_HOST_MEMORY
from gpualloc.engine.state cimport Fence


cdef int uses_add(PoolState* pool, Block* block, Lane* lane) noexcept nogil:
    cdef Fence* use = block.fence.next
    while use != NULL and not (use.lane == lane and use.sequence == 0):
        use = use.next
    if use != NULL or lane == block.fence.lane:
        return OK
    if not store_reserve(&pool.fences, 1):
        return OUT_OF_HOST_MEMORY
    fences_add(pool, &block.fence, lane, 0)
    lane.users += 1
    return OK


cdef void add_uses_since_capture(SlowPath* slow, Block* block) noexcept nogil:
    """A block that outlives its capture may since have been used as an ordinary one of its stream."""
    cdef Lane* born = block.fence.lane
    cdef Lane* lane = NULL
    if slow.can_call and lane_resolve(slow, born.stream, 0, &lane) == OK:
        uses_add(slow.pool, block, lane)
    if lane == born:
        return
    uses_add(slow.pool, block, slow.pool.legacy)  # graphs are mostly launched, and their results read, on it
    if slow.can_call and (lane == NULL or lane.is_graph):
        lane = lane_before_capture(slow.pool, born.stream)
        if lane != NULL:
            uses_add(slow.pool, block, lane)


cdef void seal(SlowPath* slow, Fence* use) noexcept nogil:
    use.lane.users -= 1
    use.lane = lane_seal(slow, use.lane, &use.sequence)


cdef void uses_seal(SlowPath* slow, Block* block) noexcept nogil:
    """Lists the fences anew, since two uses may end on one lane."""
    if block.fence.lane.is_graph:
        add_uses_since_capture(slow, block)
    cdef Fence* node = block.fence.next
    cdef Fence fence
    block.fence.next = NULL
    seal(slow, &block.fence)
    while node != NULL:
        fence = node[0]
        store_give(&slow.pool.fences, node)
        if fence.sequence == 0:
            seal(slow, &fence)
        fences_add(slow.pool, &block.fence, fence.lane, fence.sequence)
        node = fence.next
