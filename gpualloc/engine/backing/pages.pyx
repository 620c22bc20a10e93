# The paged backing's memory: mapping new pages, moving idle ones to where they are needed, and giving them back.

cdef struct Sizes:
    size_t above
    size_t up_to


cdef int pages_fill(SlowPath* slow, Block* hole, Page* pages, size_t count) noexcept nogil:
    """Maps the pages side by side in a FILLING hole of their size, without the lock; the caller then notes them. If
    that fails, it gives up the hole, and the caller may take the pages back at once: the driver keeps one for as long
    as it is mapped."""
    cdef uintptr_t address = hole.address
    cdef size_t position, stuck = 0
    for position in range(count):
        pages[position].address, pages[position].is_mapped = address, False
        address += pages[position].size
    flight_begin(slow)
    cdef int status = pages_install(slow.pool, pages, count)
    flight_end(slow)
    if status == OK:
        hole.state = CLAIMED
        return OK
    for position in range(count):
        stuck += pages[position].size if pages[position].is_mapped else 0
    if stuck == 0:
        regions_list_hole(slow.pool, hole)
        return status
    if stuck < hole.size:
        if not heap_reserve_splits(slow.pool, 1, 0):
            return OUT_OF_HOST_MEMORY
        regions_list_hole(slow.pool, heap_split(slow.pool, hole, stuck))
    chores_add(slow.pool, hole, RETIRING, False)
    return status


cdef int await_ranges(SlowPath* slow, Lane* lane, Block* first, uintptr_t end, size_t* fences) noexcept nogil:
    cdef int status = run_await(slow, lane, first, end)
    fences[0] += run_carving_fences(first, end) if status == OK else 0
    return status


cdef int follow_plan(SlowPath* slow, Lane* lane, Plan* plan) noexcept nogil:
    """Orders the lane after every user of the plan's ranges, so that one stamp of its own can stand for them all."""
    cdef Block* hole = plan.hole
    cdef size_t position, fences = 0
    cdef Source* source
    cdef int status = OK
    for position in range(plan.source_count):
        source = &plan.sources[position]
        status = status or await_ranges(slow, lane, source.first, source.page.address + source.page.size, &fences)
    if plan.below > 0:
        status = status or await_ranges(slow, lane, block_at(hole, hole.address - plan.below), hole.address, &fences)
    if plan.above > 0:
        status = status or await_ranges(slow, lane, hole.after, hole.after.address + plan.above, &fences)
    if status == OK and not heap_reserve_splits(slow.pool, 2 * plan.source_count + 4, fences):
        return OUT_OF_HOST_MEMORY
    return status


cdef Block* claim(Lane* lane, Block* first, uintptr_t address, size_t size, Block* claimed) noexcept nogil:
    """Sets apart that part of a run, which the lane has waited for, and puts it at the head of the `claimed` list."""
    cdef size_t reach = address + size - first.address
    cdef bint is_busy = run_from(first, Requester(NULL, FOR_NOTHING), reach, SIZE_MAX) < reach
    cdef Block* block = run_carve(lane.pool, first, address, size)
    block.state, block.next = CLAIMED, claimed
    if is_busy:
        block.lane, block.freed_at = lane, lane_stamp(lane.pool, lane)
    return block


cdef void unclaim(PoolState* pool, Block* claimed) noexcept nogil:
    cdef Block* block
    while claimed != NULL:
        block, claimed = claimed, claimed.next
        heap_insert(pool, block)


cdef int highest_first(const void* one, const void* other) noexcept nogil:
    return -1 if (<const Source*>one).page.address > (<const Source*>other).page.address else 1


cdef inline bint lies_just_over(Page page, Page other) noexcept nogil:
    return page.address == other.address + other.size and not page.starts_region


cdef Block* claim_sources(Lane* lane, Plan* plan) noexcept nogil:
    """From the highest address down, since carving keeps only the ranges beneath it as they were. Pages that adjoin
    become one range, which the driver unmaps in one call."""
    cdef size_t position, size = 0
    cdef Source* source
    cdef Block* claimed = NULL
    if plan.source_count > 1:
        qsort(plan.sources, plan.source_count, sizeof(Source), highest_first)
    for position in range(plan.source_count):
        source = &plan.sources[position]
        size += source.page.size
        if position + 1 == plan.source_count or not lies_just_over(source.page, source[1].page):
            claimed, size = claim(lane, source.first, source.page.address, size, claimed), 0
    return claimed


cdef Block* claim_sides(Lane* lane, Plan* plan) noexcept nogil:
    cdef Block* hole = plan.hole
    cdef uintptr_t bottom = hole.address - plan.below
    cdef Block* claimed = claim(lane, hole.after, hole.after.address, plan.above, NULL) if plan.above > 0 else NULL
    return claim(lane, block_at(hole, bottom), bottom, plan.below, claimed) if plan.below > 0 else claimed


cdef uint64_t retire_sources(PoolState* pool, Heap* taker, Block* claimed) noexcept nogil:
    """Returns the latest stamp of their users, or 0."""
    cdef uint64_t latest = 0
    cdef Block* block
    while claimed != NULL:
        block, claimed = claimed, claimed.next
        latest = max(latest, block.freed_at if block.lane != NULL else 0)
        budget_pass(block.heap, taker, block.size)
        chores_add(pool, block, RETIRING, block.lane != NULL)
    return latest


cdef int map_planned(SlowPath* slow, Plan* plan, Block* hole, size_t page_size) noexcept nogil:
    """The sources' pages, and then new ones to the end of the claimed hole."""
    cdef size_t fresh = hole.size - plan.moved, position, moved = plan.source_count
    cdef size_t count = moved + (fresh + page_size - 1) // page_size
    cdef Page* pages = <Page*>malloc(count * sizeof(Page))
    for position in range(count if pages != NULL else 0):
        pages[position] = card_page(plan.heap, 0, 0, min(page_size, fresh))
        if position < moved:
            pages[position].handle = plan.sources[position].page.handle
            pages[position].size = plan.sources[position].page.size
        else:
            fresh -= pages[position].size
    cdef int status = supply_obtain(slow, pages + moved, count - moved) if pages != NULL else OUT_OF_HOST_MEMORY
    if status != OK:
        regions_list_hole(slow.pool, hole)
    status = status or pages_fill(slow, hole, pages, count)
    for position in range(count if pages != NULL else 0):
        if status != OK and position >= moved:
            supply_take_back(slow, pages[position])
        elif position >= moved:
            away_enter(slow.pool, pages[position])
        elif status == OK:
            page_note(slow.pool, pages[position])
    free(pages)
    slow.device_is_short |= status != OK
    return status


cdef int pages_carry_out(SlowPath* slow, Lane* lane, Plan* plan, size_t fresh, size_t page_size,
                         Block** first) noexcept nogil:
    """Maps the plan's sources, and `fresh` bytes of new pages of at most `page_size`. Sets `first` to the start of the
    run that holds the request. It releases the lock meanwhile, and leaves chores. A failure loses nothing."""
    cdef PoolState* pool = slow.pool
    cdef size_t size = plan.moved + fresh
    cdef uintptr_t start = plan.hole.address + (plan.hole.size - size if plan.at_top else 0)
    if not plan.needed <= size <= plan.hole.size:
        return invariant_broken(pool, "the pages that were planned for a request do not fit it")
    cdef int status = follow_plan(slow, lane, plan)
    if status != OK:
        return status
    cdef Block* sources = claim_sources(lane, plan)
    cdef Block* sides = claim_sides(lane, plan)
    cdef Block* block = run_carve(pool, plan.hole, start, size)
    block.state = FILLING
    pool.chores.flights += 1        # until the claims are settled
    status = map_planned(slow, plan, block, page_size)
    pool.chores.flights -= 1
    unclaim(pool, sides)
    if status != OK:
        unclaim(pool, sources)
        return status

    # Listed as the lane's own, the rest of the last page merges with what the lane frees. A graph must not keep it,
    # and the host looks only at what is ready.
    cdef bint is_lanes = not lane.is_graph and lane_reuses_in_order(lane)
    cdef Index* index = &cache_of(lane, plan.heap.space).indexes[plan.heap.number] if is_lanes else &plan.heap.ready
    block.state, block.lane, block.freed_at = FREE, lane if is_lanes else NULL, retire_sources(pool, plan.heap, sources)
    pool.counters.pages_moved += plan.source_count
    plan.heap.space.tag.counters.pages_moved += plan.source_count
    count_peak_reserved(plan.heap)
    order_fence(slow, block.freed_at)   # for the old addresses
    first[0] = block_at(heap_merge_into(pool, index, block), start - plan.below)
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
    """From the top of a ready range down. It leaves chores."""
    cdef PoolState* pool = slow.pool
    cdef Heap* heap = block.heap
    cdef uintptr_t start = block.address, end = block.address + block.size
    cdef Page page = card_page(heap, 0, end, 0)
    while page.address > start and reserved_after_chores(pool) > keep:
        page = page_at(pool, heap, page.address - 1)
        if not sizes.above < page.size <= sizes.up_to or page.address < start or page.address + page.size > end:
            continue
        if not heap_reserve_splits(pool, 2, 0):
            return OUT_OF_HOST_MEMORY
        chores_release(pool, run_carve(pool, block, page.address, page.size), page)
    return OK


cdef int pages_release(SlowPath* slow, Heap* heap, size_t keep, Sizes sizes, size_t looks) noexcept nogil:
    """Releases ready pages of those sizes, until the pool has at most `keep` bytes reserved or `looks` ranges have been
    examined."""
    cdef Block* block = index_first(&heap.ready, class_of(max(sizes.above, slow.pool.context.granularity)))
    cdef Block* following
    cdef int status = OK
    while block != NULL and status == OK and reserved_after_chores(slow.pool) > keep and looks > 0:
        looks -= 1
        following = index_following(block)
        status = release_from(slow, block, keep, sizes)
        block = following
    return status or chores_do_all(slow)


cdef int pages_trim(SlowPath* slow, Heap* heap, size_t keep) noexcept nogil:
    return pages_release(slow, heap, keep, Sizes(0, SIZE_MAX), SIZE_MAX) or regions_drop_unused(slow, heap)
