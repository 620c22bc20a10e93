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
    size_t margin                   # by which the hole must be longer than that
    size_t below                    # free bytes just beneath the hole that the request uses too
    size_t above                    # and just over it
    Block* run                      # if there is no hole
    Source* sources                 # the caller frees them
    size_t source_count
    size_t source_capacity
    size_t moved                    # the bytes of the sources

cdef size_t WIDE_GAP = 16 * MIB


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
    if needed + plan.margin <= hole.size and (plan.hole == NULL or needed < plan.needed):
        plan.hole = hole
        plan.needed = needed
        plan.at_top = above > below and needed < hole.size
        plan.below = 0 if plan.at_top else below
        plan.above = size - min(size, plan.below + needed)


cdef int plan_placement(SlowPath* slow, Heap* heap, size_t size, Requester requester, size_t margin,
                        Plan* plan) noexcept nogil:
    cdef Block* hole = index_first(&heap.holes, 0)
    cdef size_t looks = sweep_of(slow)
    memset(plan, 0, sizeof(Plan))
    plan.heap = heap
    plan.margin = margin
    while hole != NULL and looks > 0:
        consider_hole(slow, plan, hole, size, requester)
        hole = index_following(hole)
        looks -= 1
    if hole != NULL:                # those were the smallest, and may all have been too small
        hole = index_find(&heap.holes, size + 2 * margin, sweep_of(slow))
    if hole != NULL:
        consider_hole(slow, plan, hole, size, requester)
    if plan.run != NULL:
        plan.hole = NULL
    if plan.run != NULL or plan.hole != NULL:
        return OK
    cdef int status = regions_add(slow, heap, size + 2 * margin)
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


cdef inline bint is_unmapped(Block* block) noexcept nogil:
    return block.state == HOLE or block.state == EDGE


cdef bint gives_pages_first(Block* block) noexcept nogil:
    """The narrow gaps between live blocks come last. While they keep their pages, small blocks go on filling them;
    otherwise those are cut from long ranges, and each that survives there pins pages at both its ends.

    A ring gives the pages beside its holes first, since taking any other would cut it in two.
    """
    if is_ring(block.heap):
        return is_unmapped(block.before) or is_unmapped(block.after)
    return block.size >= WIDE_GAP


cdef bint add_sources_of(SlowPath* slow, Block* block, Requester requester, size_t largest, Plan* plan) noexcept nogil:
    cdef bint goes_up = is_ring(block.heap) and is_unmapped(block.before)
    cdef uintptr_t start = block.address, end = block.address + block.size
    cdef Page page
    while start < end and plan.moved < plan.needed and range_suits(block, requester):
        page = page_at(slow.pool, block.heap, start if goes_up else end - 1)
        start, end = (page.address + page.size, end) if goes_up else (start, page.address)
        if page.size > min(largest, plan.hole.size - plan.moved) or is_in_request(plan, page):
            continue
        if page_is_idle(slow, page, block, requester) and not add_source(plan, page, block):
            return False
    return True


cdef bint plan_sources(SlowPath* slow, Heap* heap, Requester requester, size_t largest, Plan* plan) noexcept nogil:
    """Adds idle pages of `heap` that are no larger than `largest`, until there are enough. False without host memory.
    In each of two rounds, finished ranges give their pages first, and shorter ones before longer ones, which more
    requests fit."""
    cdef size_t shortest = 0 if slow.is_thorough else slow.pool.context.granularity // 2
    cdef Cursor cursor
    cdef Block* block = cursor_start(&cursor, heap, shortest if is_ring(heap) else WIDE_GAP)
    while block != NULL and plan.moved < plan.needed:
        if gives_pages_first(block) and not add_sources_of(slow, block, requester, largest, plan):
            return False
        block = cursor_advance(&cursor)
    block = cursor_start(&cursor, heap, shortest)
    while block != NULL and plan.moved < plan.needed:
        if not gives_pages_first(block) and not add_sources_of(slow, block, requester, largest, plan):
            return False
        block = cursor_advance(&cursor)
    return True


cdef Block* narrowest_inner_hole(Heap* heap, size_t looks) noexcept nogil:
    cdef Block* hole = index_first(&heap.holes, 0)
    while hole != NULL and looks > 0:
        if hole.before.state != EDGE and hole.after.state != EDGE:
            return hole
        hole = index_following(hole)
        looks -= 1
    return NULL


cdef bint plan_mending(SlowPath* slow, Heap* heap, size_t room, Plan* plan) noexcept nogil:
    """Fills the narrowest hole within a ring: with up to `room` new bytes, and idle pages from its end. False as above.
    If the top page is idle but too large for the hole, `run` is the range that has it. The end keeps its pages while
    the next block is due there. They go from the top, or they would leave a hole."""
    memset(plan, 0, sizeof(Plan))
    plan.heap = heap
    plan.hole = narrowest_inner_hole(heap, sweep_of(slow))
    if plan.hole == NULL:
        return True
    cdef Block* last = heap.regions.edge.before
    last = last.before if last.state == HOLE else last
    cdef uintptr_t end = last.address + last.size
    cdef bint is_spare = last.index == &heap.ready and not last.address <= heap.ring_head <= end
    cdef Page page
    while is_spare and end > last.address and plan.moved + room < plan.hole.size:
        page = page_at(slow.pool, heap, end - 1)
        if page.address < last.address or plan.moved + page.size > plan.hole.size:
            plan.run = last if page.address >= last.address and plan.moved == 0 else NULL
            break
        if not add_source(plan, page, last):
            return False
        end = page.address
    plan.needed = min(plan.moved + room, plan.hole.size)
    return True
