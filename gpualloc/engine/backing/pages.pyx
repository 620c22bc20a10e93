# The paged backing's memory: mapping new pages, moving idle ones to where they are needed, and giving them back.

cdef struct Sizes:
    size_t above
    size_t up_to


cdef int map_pages(SlowPath* slow, Plan* plan, uintptr_t start, size_t fresh, size_t page_size) noexcept nogil:
    """Maps the sources' pages from `start`, then new ones; or else leaves all as it was."""
    cdef PoolState* pool = slow.pool
    cdef Context* context = &pool.context
    cdef uintptr_t first_fresh = start + plan.moved, end = first_fresh + fresh, filled = start, mapped = start
    cdef size_t source
    cdef Page page
    cdef int status = OK
    create = context.driver.host_page_create if pool.kind == PINNED_MEMORY else context.driver.page_create
    for source in range(plan.source_count):
        page = plan.sources[source].page
        page_note(pool, card_page(plan.heap, page.handle, filled, page.size))
        filled += page.size
    while status == OK and filled < end:
        page = card_page(plan.heap, 0, filled, min(page_size, end - filled))
        status = memory_status(create(context, page.size, &page.handle), "cuMemCreate")
        if status == OK:
            page_note(pool, page)
            filled += page.size
    while status == OK and mapped < end:
        page = page_at(pool, plan.heap, mapped)
        status = memory_status(context.driver.page_map(context, mapped, page.size, page.handle), "cuMemMap")
        mapped += page.size if status == OK else 0
    status = status or grant_access(pool, start, end - start)
    if status != OK:
        slow.device_is_short = True
        if mapped > start:
            context.driver.page_unmap(context, start, mapped - start)
        while first_fresh < filled:
            page = page_at(pool, plan.heap, first_fresh)
            context.driver.page_release(context, page.handle)
            first_fresh += page.size
    return status


cdef int follow_sources(SlowPath* slow, Lane* lane, Plan* plan, uint64_t* sequence) noexcept nogil:
    """Orders the lane after every user of the pages, so that one fence of its own can stand for them all."""
    cdef bint are_busy = False
    cdef size_t position, reach, fences = 2     # those two are the hole's
    cdef Source* source
    cdef int status
    for position in range(plan.source_count):
        source = &plan.sources[position]
        reach = source.page.address + source.page.size - source.first.address
        are_busy |= run_from(source.first, Requester(NULL, False), reach, SIZE_MAX) < reach
        status = run_await(slow, lane, source.first, source.first.address + reach)
        if status != OK:
            return status
        fences += run_carving_fences(source.first, source.first.address + reach)
    if not heap_reserve_splits(slow.pool, 2 * plan.source_count + 3, fences):
        return OUT_OF_HOST_MEMORY
    sequence[0] = lane.clock if are_busy else 0
    return lane_mark(slow, lane) if are_busy else OK


cdef int highest_first(const void* one, const void* other) noexcept nogil:
    return -1 if (<const Source*>one).page.address > (<const Source*>other).page.address else 1


cdef void retire_sources(PoolState* pool, Plan* plan, Lane* lane, uint64_t sequence) noexcept nogil:
    """From the highest address down, since carving keeps only the ranges beneath it as they were."""
    cdef size_t position
    cdef Source* source
    cdef Block* block
    if plan.source_count > 1:
        qsort(plan.sources, plan.source_count, sizeof(Source), highest_first)
    for position in range(plan.source_count):
        source = &plan.sources[position]
        block = run_carve(pool, source.first, source.page.address, source.page.size)
        block.fence.lane = lane
        block.fence.sequence = sequence
        budget_pass(block.heap, plan.heap, block.size)
        regions_retire(block)
    pool.counters.pages_moved += plan.source_count
    plan.heap.space.counters.pages_moved += plan.source_count


cdef int pages_carry_out(SlowPath* slow, Lane* lane, Plan* plan, size_t fresh, size_t page_size,
                         Block** first) noexcept nogil:
    """Maps the plan's sources, and `fresh` bytes of new pages of at most `page_size`. Sets `first` to the start of the
    run that holds the request. A failure changes nothing."""
    cdef PoolState* pool = slow.pool
    cdef Heap* heap = plan.heap
    cdef size_t size = plan.moved + fresh
    cdef uintptr_t start = plan.hole.address + (plan.hole.size - size if plan.at_top else 0)
    cdef uint64_t sequence = 0
    if not plan.needed <= size <= plan.hole.size:
        return invariant_broken(pool, "the pages that were planned for a request do not fit it")
    cdef int status = follow_sources(slow, lane, plan, &sequence) or map_pages(slow, plan, start, fresh, page_size)
    if status != OK:
        return status
    budget_reserve(pool, heap, fresh)
    retire_sources(pool, plan, lane, sequence)

    # Listed as the lane's own, the rest of the last page merges with what the lane frees. A graph must not keep it,
    # and the host looks only at what is ready.
    cdef bint is_lanes = not lane.is_graph and heap.space.reuses_in_order
    cdef Block* block = run_carve(pool, plan.hole, start, size)
    block.state = FREE
    block.fence.lane = lane if is_lanes else NULL
    block.fence.sequence = sequence
    cdef Index* index = &cache_of(lane, heap.space).indexes[heap.number] if is_lanes else &heap.ready
    block = heap_merge_into(pool, index, block)
    first[0] = block_at(block, start - plan.below)
    if plan.moved > 0:
        lane_poll(slow, lane)
        lane_settle_retiring(lane)
        regions_unmap_retired(slow)     # what cannot be unmapped now stays queued
    return OK


cdef size_t whole_page_bytes(PoolState* pool, Block* block) noexcept nogil:
    """Of a free range."""
    cdef uintptr_t start = block.address, end = block.address + block.size
    cdef Page lowest = page_at(pool, block.heap, start), highest = page_at(pool, block.heap, end - 1)
    if lowest.address < start:
        start = lowest.address + lowest.size
    if highest.address + highest.size > end:
        end = highest.address
    return end - min(start, end)


cdef int release_from(SlowPath* slow, Block* block, size_t keep, Sizes sizes) noexcept nogil:
    """Leaves them mapped. From the top of a ready range down. A page lives on until it is unmapped, so that may fail
    and be tried again."""
    cdef PoolState* pool = slow.pool
    cdef Context* context = &pool.context
    cdef Heap* heap = block.heap
    cdef uintptr_t start = block.address, end = block.address + block.size
    cdef Page page = card_page(heap, 0, end, 0)
    cdef int status
    while page.address > start and pool.counters.reserved_bytes > keep:
        page = page_at(pool, heap, page.address - 1)
        if not sizes.above < page.size <= sizes.up_to or page.address < start or page.address + page.size > end:
            continue
        if not heap_reserve_splits(pool, 2, 0):
            return OUT_OF_HOST_MEMORY
        status = driver_status(context.driver.page_release(context, page.handle), "cuMemRelease")
        if status != OK:
            return status
        budget_release(pool, heap, page.size)
        regions_retire(run_carve(pool, block, page.address, page.size))
    return OK


cdef int pages_release(SlowPath* slow, Heap* heap, size_t keep, Sizes sizes, size_t looks) noexcept nogil:
    """Releases ready pages of those sizes, until the pool has at most `keep` bytes reserved or `looks` ranges have been
    examined."""
    cdef Block* block = index_first(&heap.ready, class_of(max(sizes.above, slow.pool.context.granularity)))
    cdef Block* following
    cdef int status = OK
    while block != NULL and status == OK and slow.pool.counters.reserved_bytes > keep and looks > 0:
        looks -= 1
        following = index_following(block)
        status = release_from(slow, block, keep, sizes)
        block = following
    return status or regions_unmap_retired(slow)
