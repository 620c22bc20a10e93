from libc.stdint cimport SIZE_MAX, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc

from gpualloc._driver cimport Context
from gpualloc.engine.backing.regions cimport regions_add, regions_carve, regions_page, regions_page_size, regions_retire
from gpualloc.engine.backing.regions cimport regions_unmap_retired, round_up, whole_page_bytes
from gpualloc.engine.heap.index cimport class_of, index_first, index_following
from gpualloc.engine.heap.ranges cimport Cursor, cursor_advance, cursor_start, heap_merge_into, heap_reserve_splits
from gpualloc.engine.heap.runs cimport range_suits, run_size, run_start, runs_join_split_pages
from gpualloc.engine.order.fences cimport fences_clear, lane_mark, lane_poll, stream_await_all
from gpualloc.engine.policy.budget cimport budget_allows, budget_release, budget_reserve
from gpualloc.engine.runtime.failure cimport driver_status, memory_status
from gpualloc.engine.runtime.platform cimport OK, OUT_OF_HOST_MEMORY, OUT_OF_MEMORY, lowest_bit
from gpualloc.engine.state cimport FREE, PoolState




cdef struct Source:                 # idle pages inside one free range
    Block* block
    uintptr_t address
    size_t size

cdef struct Plan:
    Block* hole
    uintptr_t address               # the part of the hole to map
    size_t size
    uintptr_t request_start         # what the request will occupy, free neighbours included
    uintptr_t request_end
    Source* sources
    size_t source_count
    size_t moved                    # bytes that the sources give; the rest is new


cdef void consider_hole(Plan* plan, Block* hole, size_t size, Requester requester) noexcept nogil:
    """Keeps the placement that maps least, counting the free ranges on either side; then the smallest hole."""
    cdef size_t below = hole.address - run_start(hole, requester).address
    cdef size_t above = run_size(hole.after, requester, SIZE_MAX)
    if below + hole.size + above < size:
        return
    cdef size_t mapped = min(round_up(size - min(max(below, above), size - 1), hole.heap.page_size), hole.size)
    if plan.hole != NULL and mapped >= plan.size:
        return
    cdef bint at_top = above > below and mapped < hole.size
    plan.hole = hole
    plan.size = mapped
    plan.address = hole.address + hole.size - mapped if at_top else hole.address
    plan.request_start = plan.address if at_top else plan.address - below
    plan.request_end = plan.request_start + size


cdef int plan_placement(SlowPath* slow, Heap* heap, size_t size, Requester requester, Plan* plan) noexcept nogil:
    cdef Block* hole = index_first(&heap.holes, 0)
    plan.hole = NULL
    plan.sources = NULL
    plan.source_count = plan.moved = 0
    while hole != NULL:
        consider_hole(plan, hole, size, requester)
        hole = index_following(hole)
    if plan.hole != NULL:
        return OK
    cdef int status = regions_add(slow, heap, size)
    return plan_placement(slow, heap, size, requester, plan) if status == OK else status


cdef void plan_sources(PoolState* pool, Heap* heap, Requester requester, Plan* plan) noexcept nogil:
    """Finished ranges give their pages first, and small ranges before large ones, which more requests fit."""
    cdef Cursor cursor
    cdef Block* block = cursor_start(&cursor, pool, heap, heap.page_size)
    cdef uintptr_t start, end
    cdef size_t size
    while block != NULL and plan.moved < plan.size:
        start, end = block.address, block.address + block.size
        if plan.request_start <= start < plan.request_end:
            start = min(plan.request_end, end)
        size = min(whole_page_bytes(start, end - start, heap.page_size), plan.size - plan.moved)
        if size > 0 and range_suits(block, requester):
            plan.sources[plan.source_count] = Source(block, (end & ~(heap.page_size - 1)) - size, size)
            plan.source_count += 1
            plan.moved += size
        block = cursor_advance(&cursor)


cdef int map_pages(SlowPath* slow, Heap* heap, Plan* plan) noexcept nogil:
    """Puts the sources' pages, then new ones, behind the planned addresses; or else leaves all as it was."""
    cdef Context* context = &slow.pool.context
    cdef size_t page_size = heap.page_size
    cdef uint64_t* pages = regions_page(heap, plan.address)
    cdef uint64_t peers = slow.pool.peers
    cdef size_t count = 0, mapped = 0, source, page
    cdef int status = OK
    for source in range(plan.source_count):
        for page in range(plan.sources[source].size // page_size):
            pages[count] = regions_page(heap, plan.sources[source].address)[page]
            count += 1
    while status == OK and count * page_size < plan.size:
        status = memory_status(context.driver.page_create(context, page_size, &pages[count]), "cuMemCreate")
        count += status == OK
    while status == OK and mapped < plan.size:
        status = memory_status(
            context.driver.page_map(context, plan.address + mapped, page_size, pages[mapped // page_size]), "cuMemMap"
        )
        mapped += page_size if status == OK else 0
    if status == OK:
        status = grant_access(context, plan, context.ordinal)
    while status == OK and peers != 0:
        status = grant_access(context, plan, lowest_bit(peers))
        peers &= peers - 1
    if status != OK:
        slow.device_is_short = True
        if mapped > 0:
            context.driver.page_unmap(context, plan.address, mapped)
        for page in range(plan.moved // page_size, count):
            context.driver.page_release(context, pages[page])
    return status


cdef int grant_access(Context* context, Plan* plan, int ordinal) noexcept nogil:
    return memory_status(context.driver.set_access(context, plan.address, plan.size, ordinal), "cuMemSetAccess")


cdef int follow_sources(SlowPath* slow, Lane* lane, Plan* plan, uint64_t* sequence) noexcept nogil:
    """Orders the lane after every user of the pages, so that one fence of its own can stand for them all."""
    cdef bint are_busy = False
    cdef size_t source
    cdef int status
    for source in range(plan.source_count):
        are_busy |= not range_suits(plan.sources[source].block, Requester(NULL, False))
        status = stream_await_all(slow, lane, &plan.sources[source].block.fence)
        if status != OK:
            return status
    sequence[0] = lane.clock if are_busy else 0
    return lane_mark(slow, lane) if are_busy else OK


cdef Block* carve_with_fence(PoolState* pool, Source part, Lane* lane, uint64_t sequence) noexcept nogil:
    cdef Block* block = regions_carve(pool, part.block, part.address, part.size)
    fences_clear(pool, &block.fence)
    block.fence.lane = lane
    block.fence.sequence = sequence
    return block


cdef int carry_out(SlowPath* slow, Heap* heap, Lane* lane, Requester requester, Plan* plan, Block** first) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef uint64_t sequence = 0
    cdef size_t source
    cdef int status = budget_allows(slow, plan.size - plan.moved)
    if status == OK and not heap_reserve_splits(pool, 2 * plan.source_count + 3):
        status = OUT_OF_HOST_MEMORY
    if status == OK:
        status = follow_sources(slow, lane, plan, &sequence)
    if status == OK:
        status = map_pages(slow, heap, plan)
    if status != OK:
        return status

    budget_reserve(pool, heap, plan.size - plan.moved)
    pool.counters.pages_moved += plan.moved // heap.page_size
    pool.repeated_moves += plan.moved
    for source in range(plan.source_count):
        regions_retire(heap, carve_with_fence(pool, plan.sources[source], lane, sequence))

    # Listed as the lane's own, the rest of the last page merges with what the lane frees. A graph must not keep it.
    cdef Lane* keeper = NULL if lane.is_graph else lane
    cdef Block* block = carve_with_fence(pool, Source(plan.hole, plan.address, plan.size), keeper, sequence)
    block.state = FREE
    block = heap_merge_into(pool, &heap.ready if lane.is_graph else &lane.indexes[heap.number], block)
    first[0] = run_start(block, requester)
    if plan.moved > 0:
        lane_poll(slow, lane)
        regions_unmap_retired(slow, heap)      # what cannot be unmapped now stays queued
    return OK


cdef int pages_grow(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester, size_t most,
                    Block** first) noexcept nogil:
    cdef Plan plan
    if most < regions_page_size(slow.pool, heap):
        return OUT_OF_MEMORY
    cdef int status = plan_placement(slow, heap, size, requester, &plan)
    if status != OK:
        return status
    return carry_out(slow, heap, lane, requester, &plan, first) if plan.size <= most else OUT_OF_MEMORY


cdef int pages_assemble(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester,
                        Block** first) noexcept nogil:
    cdef Plan plan
    cdef int status = plan_placement(slow, heap, size, requester, &plan)
    if status != OK:
        return status
    plan.sources = <Source*>malloc(plan.size // heap.page_size * sizeof(Source))
    if plan.sources == NULL:
        return OUT_OF_HOST_MEMORY
    # Moving a busy page takes an event on the lane, even if the page is the lane's own.
    cdef Requester mover = requester if slow.can_wait else Requester(NULL, False)
    plan_sources(slow.pool, heap, mover, &plan)
    if plan.moved < plan.size and runs_join_split_pages(slow.pool, heap, mover):
        plan.source_count = plan.moved = 0
        plan_sources(slow.pool, heap, mover, &plan)
    status = carry_out(slow, heap, lane, requester, &plan, first)
    free(plan.sources)
    return status


cdef size_t pages_idle_bytes(SlowPath* slow, Heap* heap, Requester requester) noexcept nogil:
    cdef size_t total = 0
    cdef Cursor cursor
    cdef Block* block = cursor_start(&cursor, slow.pool, heap, heap.page_size)
    while block != NULL:
        if range_suits(block, requester):
            total += whole_page_bytes(block.address, block.size, heap.page_size)
        block = cursor_advance(&cursor)
    return total


cdef int release_from(SlowPath* slow, Block* block, size_t keep) noexcept nogil:
    """Releases pages from the top of a ready range. Each lives on until it is unmapped, so that may fail and wait."""
    cdef PoolState* pool = slow.pool
    cdef Context* context = &pool.context
    cdef Heap* heap = block.heap
    cdef size_t available = whole_page_bytes(block.address, block.size, heap.page_size), released = 0
    cdef uintptr_t address = (block.address + block.size) & ~(heap.page_size - 1)
    cdef int status = OK if heap_reserve_splits(pool, 2) else OUT_OF_HOST_MEMORY
    while status == OK and released < available and pool.counters.reserved_bytes > keep:
        status = driver_status(
            context.driver.page_release(context, regions_page(heap, address - heap.page_size)[0]), "cuMemRelease"
        )
        if status == OK:
            address -= heap.page_size
            released += heap.page_size
            budget_release(pool, heap, heap.page_size)
    if released > 0:
        regions_retire(heap, regions_carve(pool, block, address, released))
    return status


cdef int pages_release(SlowPath* slow, Heap* heap, size_t keep) noexcept nogil:
    cdef Block* block = index_first(&heap.ready, class_of(heap.page_size))
    cdef Block* following
    cdef int status = OK
    while block != NULL and status == OK and slow.pool.counters.reserved_bytes > keep:
        following = index_following(block)
        status = release_from(slow, block, keep)
        block = following
    return regions_unmap_retired(slow, heap) if status == OK else status
