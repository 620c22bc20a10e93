from libc.stdlib cimport malloc
from libc.string cimport memset

from gpualloc._driver cimport DEVICE_MEMORY
from gpualloc.engine.backing.regions cimport regions_page_size, whole_page_bytes
from gpualloc.engine.backing.slabs cimport SLAB_STEP, is_whole_slab
from gpualloc.engine.heap.index cimport index_first, index_following
from gpualloc.engine.heap.ranges cimport Cursor, cursor_advance, cursor_start
from gpualloc.engine.heap.runs cimport Requester, range_suits
from gpualloc.engine.observe.debug cimport GUARD_BYTES
from gpualloc.engine.order.fences cimport fence_has_finished, lane_has_caught_up
from gpualloc.engine.order.lanes cimport lanes_gather, lanes_poll
from gpualloc.engine.policy.budget cimport budget_room
from gpualloc.engine.policy.trim cimport trim_to_budget
from gpualloc.engine.runtime.platform cimport FORKED, OK, OUT_OF_HOST_MEMORY, lock_acquire, lock_release
from gpualloc.engine.runtime.registry cimport pools_compete, registry_next
from gpualloc.engine.runtime.slow_path cimport has_flag, is_forked, slow_path_begin, slow_path_end
from gpualloc.engine.state cimport BIN_COUNT, DEBUGGING, EDGE, HEAP_COUNT, HOLE, LARGE_HEAP, LIVE, OVER_LIMIT, PAGED
from gpualloc.engine.state cimport RETIRING, SMALL_HEAP, Fence, Index, Lane, Region, SlowPath, StackState





cdef Block* first_from(PoolState* pool, int number, Region* region) noexcept nogil:
    if region == NULL and number == SMALL_HEAP:
        region = pool.heaps[LARGE_HEAP].regions
    return region.edge.after if region != NULL else NULL


cdef Block* first_block(PoolState* pool) noexcept nogil:
    return first_from(pool, SMALL_HEAP, pool.heaps[SMALL_HEAP].regions)


cdef Block* following_block(PoolState* pool, Block* block) noexcept nogil:
    if block.after.state != EDGE:
        return block.after
    return first_from(pool, block.heap.number, (<Region*>block.after).next)


cdef Use use_of(Block* block) noexcept nogil:
    cdef Use use = USE_IDLE
    cdef Fence* fence = &block.fence
    if block.state == LIVE:
        return USE_LIVE
    if block.state == HOLE or block.state == RETIRING:
        return USE_NONE
    while fence != NULL and use != USE_GRAPH:
        if not fence_has_finished(fence):
            use = USE_GRAPH if fence.lane.is_graph else USE_PENDING
        fence = fence.next
    return use


cdef int pool_counters(PoolState* pool, Counters* counters) noexcept nogil:
    if is_forked(pool):
        return FORKED
    cdef int* ticket = lock_acquire(&pool.lock)
    counters[0] = pool.counters
    lock_release(ticket)
    return OK


cdef size_t held_bytes(PoolState* pool) noexcept nogil:
    cdef size_t total = pool.counters.live_bytes
    cdef StackState* stack = pool.stacks
    while stack != NULL:            # its region stays live, but can be taken back once the head has fallen
        total += stack.head
        stack = stack.next
    return total


cdef Pressure pool_pressure(PoolState* pool) noexcept nogil:
    cdef Pressure pressure = Pressure(0, 0, 0)
    cdef int* ticket
    cdef PoolState* other = registry_next(NULL)
    while other != NULL:
        if pools_compete(other, pool):
            ticket = lock_acquire(&other.lock)
            if other == pool:
                pressure.own_bytes, pressure.ceiling = held_bytes(pool), min(pool.limit, pool.capacity)
            else:
                pressure.rival_bytes += held_bytes(other)
            lock_release(ticket)
        other = registry_next(other)
    return pressure


cdef int pool_reset_peaks(PoolState* pool) noexcept nogil:
    if is_forked(pool):
        return FORKED
    cdef int* ticket = lock_acquire(&pool.lock)
    pool.counters.peak_live_bytes = pool.counters.live_bytes
    pool.counters.peak_reserved_bytes = pool.counters.reserved_bytes
    lock_release(ticket)
    return OK


cdef void tally(Usage* usage, Block* block) noexcept nogil:
    cdef Use use = use_of(block)
    if use == USE_IDLE:
        usage.idle_bytes += block.size
    elif use == USE_PENDING:
        usage.pending_bytes += block.size
    else:
        usage.graph_bytes += block.size


cdef void tally_index(Usage* usage, Index* index) noexcept nogil:
    cdef Block* block = index_first(index, 0)
    while block != NULL:
        tally(usage, block)
        block = index_following(block)


cdef void measure(SlowPath* slow, Usage* usage) noexcept nogil:
    """Leaves every block where it is, so that watching a pool does not change its layout."""
    cdef PoolState* pool = slow.pool
    cdef Lane* lane = pool.lanes
    cdef Block* block
    cdef int number
    lanes_poll(slow, NULL)
    memset(usage, 0, sizeof(Usage))
    usage.counters = pool.counters
    usage.limit = pool.limit
    usage.idle_bytes = pool.quarantined_bytes
    for number in range(HEAP_COUNT):
        usage.idle_bytes += pool.heaps[number].ready.bytes
        tally_index(usage, &pool.heaps[number].multi_lane)
    while lane != NULL:
        for number in range(HEAP_COUNT):
            if lane_has_caught_up(lane):
                usage.idle_bytes += lane.indexes[number].bytes
            else:
                tally_index(usage, &lane.indexes[number])
        for number in range(BIN_COUNT if lane.bins.summary != 0 else 0):
            block = lane.bins.heads[number]
            while block != NULL:
                tally(usage, block)
                block = block.next
        lane = lane.next


cdef int pool_usage(PoolState* pool, Usage* usage) noexcept nogil:
    cdef SlowPath slow
    if slow_path_begin(&slow, pool) == FORKED:
        return FORKED
    measure(&slow, usage)
    slow_path_end(&slow)
    return OK


cdef BlockRecord record_of(Block* block) noexcept nogil:
    cdef BlockRecord record = BlockRecord(block.address, block.size, 0, NULL, NULL, USE_LIVE, False)
    record.stream = block_stream(block)
    record.use = use_of(block)
    record.starts_segment = block.before.state == EDGE or use_of(block.before) == USE_NONE
    if block.state == LIVE:
        record.requested = block.requested
        record.site = block.site
    return record


cdef int pool_shortage(PoolState* pool, Usage* usage, BlockRecord* largest, size_t count) noexcept nogil:
    """Also the largest live blocks, in falling order; records beyond the last of them are zeroed."""
    cdef SlowPath slow
    cdef size_t position
    if slow_path_begin(&slow, pool) == FORKED:
        return FORKED
    measure(&slow, usage)
    if slow.can_call:
        pool.context.driver.memory_info(&pool.context, &usage.device_free_bytes, &usage.device_total_bytes)
    memset(largest, 0, count * sizeof(BlockRecord))
    cdef Block* block = first_block(pool)
    while block != NULL:
        position = count
        while block.state == LIVE and position > 0 and block.requested > largest[position - 1].requested:
            if position < count:
                largest[position] = largest[position - 1]
            position -= 1
            largest[position] = record_of(block)
        block = following_block(pool, block)
    slow_path_end(&slow)
    return OK


cdef size_t write_records(PoolState* pool, BlockRecord* records) noexcept nogil:
    cdef size_t count = 0
    cdef Block* block = first_block(pool)
    while block != NULL:
        if use_of(block) != USE_NONE:
            if records != NULL:
                records[count] = record_of(block)
            count += 1
        block = following_block(pool, block)
    return count


cdef int pool_records(PoolState* pool, BlockRecord** records, size_t* count) noexcept nogil:
    cdef SlowPath slow
    if slow_path_begin(&slow, pool) == FORKED:
        return FORKED
    lanes_poll(&slow, NULL)
    records[0] = <BlockRecord*>malloc((write_records(pool, NULL) + 1) * sizeof(BlockRecord))
    count[0] = write_records(pool, records[0])
    slow_path_end(&slow)
    return OK if records[0] != NULL else OUT_OF_HOST_MEMORY


cdef size_t growth_step(PoolState* pool) noexcept nogil:
    if pool.backing == PAGED:       # the small heap takes any request that the large one's pages do not fit
        return regions_page_size(pool, &pool.heaps[SMALL_HEAP])
    return SLAB_STEP if pool.kind == DEVICE_MEMORY else pool.rounding + 1


cdef size_t releasable_bytes(PoolState* pool, Block* block) noexcept nogil:
    if pool.backing == PAGED:
        return whole_page_bytes(block.address, block.size, block.heap.page_size)
    return block.size if is_whole_slab(block) else 0


cdef int pool_largest_allocatable(PoolState* pool, size_t* largest) noexcept nogil:
    """The larger of the largest free range, and what could be made of all that a trim would release."""
    cdef SlowPath slow
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return status
    cdef Requester requester = Requester(NULL, True)
    cdef size_t releasable = 0, longest = 0, room = 0
    cdef Cursor cursor
    cdef Block* block
    cdef int number
    if status == OK and has_flag(pool, OVER_LIMIT):   # as an allocation would
        status = trim_to_budget(&slow)
    lanes_gather(&slow, NULL)
    for number in range(HEAP_COUNT):
        block = cursor_start(&cursor, pool, &pool.heaps[number], 0)
        while block != NULL:
            if range_suits(block, requester):
                longest = max(longest, block.size)
                releasable += releasable_bytes(pool, block)
            block = cursor_advance(&cursor)
    status = status or budget_room(&slow, releasable, &room)
    largest[0] = min(max(longest, room - room % growth_step(pool)), pool.limit)
    if has_flag(pool, DEBUGGING):
        largest[0] -= min(largest[0], GUARD_BYTES)
    slow_path_end(&slow)
    return status
