# Where a request that fits no free range gets its pages, and which idle pages move there.
# Planning may reserve addresses, but maps and moves nothing.

cdef struct Source:                 # an idle page
    Page page
    Block* first                    # the free range that has its first byte

cdef struct Plan:
    Heap* heap
    Block* hole                     # NULL: the request fits a run that was found on the way, and nothing is mapped
    bint at_top                     # which end of the hole is mapped
    size_t needed                   # the bytes that must be mapped there; more may be, as far as the hole reaches
    size_t below                    # free bytes just beneath the hole that the request uses too
    size_t above                    # and just over it
    Block* run                      # if there is no hole
    Source* sources                 # the caller frees them
    size_t source_count
    size_t source_capacity
    size_t moved                    # the bytes of the sources


cdef inline size_t plan_fresh_bytes(Plan* plan) noexcept nogil:
    """What the sources leave for new pages to fill."""
    return plan.needed - min(plan.needed, plan.moved)


cdef void consider_hole(SlowPath* slow, Plan* plan, Block* hole, size_t size, Requester requester) noexcept nogil:
    """Keeps the placement that maps least, counting the free ranges on either side.

    The search for a run may have stopped before it saw those, so one side may well hold the whole request.
    """
    cdef size_t below = run_below(hole, requester, size, sweep_of(slow))
    cdef size_t above = run_from(hole.after, requester, size, sweep_of(slow))
    if max(below, above) >= size:
        plan.run = block_at(hole, hole.address - below) if below >= size else hole.after
        return
    if below + hole.size + above < size:
        return
    cdef size_t needed = min(round_up(size - max(below, above), slow.pool.context.granularity), hole.size)
    if plan.hole == NULL or needed < plan.needed:
        plan.hole = hole
        plan.needed = needed
        plan.at_top = above > below and needed < hole.size
        plan.below = 0 if plan.at_top else below
        plan.above = size - min(size, plan.below + needed)


cdef int plan_placement(SlowPath* slow, Heap* heap, size_t size, Requester requester, Plan* plan) noexcept nogil:
    cdef Block* hole = index_first(&heap.holes, 0)
    cdef size_t looks = sweep_of(slow)
    memset(plan, 0, sizeof(Plan))
    plan.heap = heap
    while hole != NULL and looks > 0:
        consider_hole(slow, plan, hole, size, requester)
        hole = index_following(hole)
        looks -= 1
    if hole != NULL:                # those were the smallest, and may all have been too small
        hole = index_find(&heap.holes, size, sweep_of(slow))
    if hole != NULL:
        consider_hole(slow, plan, hole, size, requester)
    if plan.run != NULL:
        plan.hole = NULL
    if plan.run != NULL or plan.hole != NULL:
        return OK
    cdef int status = regions_add(slow, heap, size)
    if status == OK:
        consider_hole(slow, plan, heap.regions.edge.after, size, requester)
    return status


cdef bint add_source(Plan* plan, Page page, Block* first) noexcept nogil:
    cdef Source* sources
    if plan.source_count == plan.source_capacity:
        sources = <Source*>realloc(plan.sources, (2 * plan.source_count + 8) * sizeof(Source))
        if sources == NULL:
            return False
        plan.sources = sources
        plan.source_capacity = 2 * plan.source_count + 8
    plan.sources[plan.source_count].page = page
    plan.sources[plan.source_count].first = first
    plan.source_count += 1
    plan.moved += page.size
    return True


cdef bint page_is_idle(SlowPath* slow, Page page, Block* first, Requester requester) noexcept nogil:
    cdef size_t reach = page.address + page.size - first.address
    return page.address >= first.address and run_from(first, requester, reach, sweep_of(slow)) >= reach


cdef bint is_in_request(Plan* plan, Page page) noexcept nogil:
    cdef uintptr_t start = plan.hole.address - plan.below, end = plan.hole.address + plan.hole.size + plan.above
    return page.address < end and start < page.address + page.size


cdef bint add_sources_of(SlowPath* slow, Block* block, Requester requester, Sizes sizes, Plan* plan) noexcept nogil:
    cdef uintptr_t end = block.address + block.size
    cdef Page page
    while block.address < end and plan.moved < plan.needed and range_suits(block, requester):
        page = page_at(slow.pool, block.heap, end - 1)
        end = page.address
        if not sizes.above < page.size <= min(sizes.up_to, plan.hole.size - plan.moved) or is_in_request(plan, page):
            continue
        if page_is_idle(slow, page, block, requester) and not add_source(plan, page, block):
            return False
    return True


cdef bint plan_sources(SlowPath* slow, Heap* heap, Requester requester, Sizes sizes, Plan* plan) noexcept nogil:
    """Adds idle pages of those sizes from `heap`, until there are enough. False without host memory.

    Short ranges give their pages before long ones, which more requests fit. But narrow gaps come last: while they keep
    their pages, short blocks go on filling them, and do not cut new gaps elsewhere.
    """
    cdef Cursor cursor
    cdef Block* block = cursor_start(&cursor, heap, NARROW_GAP)
    while block != NULL and plan.moved < plan.needed:
        if block.size >= NARROW_GAP and not add_sources_of(slow, block, requester, sizes, plan):
            return False
        block = cursor_advance(&cursor)
    block = cursor_start(&cursor, heap, 0 if slow.is_thorough else slow.pool.context.granularity // 2)
    while block != NULL and plan.moved < plan.needed:
        if block.size < NARROW_GAP and not add_sources_of(slow, block, requester, sizes, plan):
            return False
        block = cursor_advance(&cursor)
    return True
