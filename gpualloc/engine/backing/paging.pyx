# How the paged backing serves a request that fits no free range: which pages it moves, makes and gives back.

cdef size_t OUTGROWN_PAGES = 4      # so many small ones give way to one new page, rather than be moved again and again


cdef inline size_t pages_in(size_t nbytes, size_t page_size) noexcept nogil:
    return (nbytes + page_size - 1) // page_size


cdef int carry_out(SlowPath* slow, Lane* lane, Plan* plan, size_t size, size_t most, Block** first) noexcept nogil:
    """With at most `most` bytes of new pages.

    A request for less than half a page gets a whole one, which is for the next too. Any other gets equal pages that end
    where it does, since a page that two blocks share is kept by whichever lives longer.
    """
    cdef PoolState* pool = slow.pool
    cdef size_t page_size = page_size_for(pool, plan.heap.number, size), least = plan_fresh_bytes(plan)
    cdef size_t pages = pages_in(least, page_size), fresh = least
    if 2 * size < page_size:
        fresh = min(pages * page_size, plan.hole.size - plan.moved, in_granules(pool, budget_short_of_end(pool)))
        fresh = max(fresh, least)
    elif pages > 0:
        page_size = round_up(pages_in(least, pages), pool.context.granularity)
    if fresh > most:
        return OUT_OF_MEMORY
    cdef int status = budget_allows(slow, fresh, 0)
    if status == OUT_OF_MEMORY and slow.is_thorough and least < fresh:
        fresh = least
        status = budget_allows(slow, fresh, 0)
    status = status or pages_carry_out(slow, lane, plan, fresh, page_size, first)
    if status == OK:
        pool.paging.moves += plan.source_count
    return status


cdef int paging_grow(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester, size_t most,
                     Block** first) noexcept nogil:
    """Sets `first` to the start of a run that holds `size` and suits `requester`. With at most `most` bytes of new
    pages, and no others."""
    cdef Plan plan
    if most < slow.pool.context.granularity:
        return OUT_OF_MEMORY
    cdef int status = plan_placement(slow, heap_to_grow(slow.pool, heap, size), size, requester, &plan)
    first[0] = plan.run
    return carry_out(slow, lane, &plan, size, most, first) if status == OK and plan.run == NULL else status


cdef inline size_t excess_of(PoolState* pool, Plan* plan) noexcept nogil:
    """The new bytes that the slack does not cover."""
    return surplus(plan_fresh_bytes(plan), slack_for(pool, plan.heap)) if plan.run == NULL else 0


cdef int plan_moves(SlowPath* slow, Heap* heap, size_t size, Requester requester, Sizes sizes,
                    Plan* plan) noexcept nogil:
    """With idle pages of those sizes: the heap's own, and then those of other heaps and spaces, largest first."""
    cdef Space* space
    cdef Heap* other
    cdef int number, status = plan_placement(slow, heap, size, requester, plan)
    if status != OK or plan.run != NULL:
        return status
    if requester.lane != NULL and requester.lane.is_graph:      # its ranges stay where its replays expect them
        requester = Requester(NULL, FOR_NOTHING)
    if not plan_sources(slow, heap, requester, sizes, plan):
        return OUT_OF_HOST_MEMORY
    for number in reversed(range(HEAP_COUNT)):
        space = &slow.pool.space
        while space != NULL:
            other, space = &space.heaps[number], space.tag.next
            if other != heap and (slow.is_thorough or (other.reserved > TINY_HEAP and excess_of(slow.pool, plan) > 0)):
                if not plan_sources(slow, other, requester, sizes, plan):
                    return OUT_OF_HOST_MEMORY
    return OK


cdef int release_other_sizes(SlowPath* slow, Sizes sizes, size_t keep) noexcept nogil:
    cdef Heap* heap = first_heap(slow.pool)
    cdef int status = OK
    lanes_gather(slow, NULL)        # only finished pages can be released
    while heap != NULL and status == OK:
        if heap.reserved > TINY_HEAP:
            status = pages_release(slow, heap, keep, Sizes(sizes.up_to, SIZE_MAX), sweep_of(slow))
            if sizes.above >= slow.pool.context.granularity:
                status = status or pages_release(slow, heap, keep, Sizes(0, sizes.above), sweep_of(slow))
        heap = next_heap(heap)
    return status


cdef int paging_assemble(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester,
                         Block** first) noexcept nogil:
    """With idle pages of a size that suits, and new ones for the rest. Other idle pages are released to make up for
    those, so pages follow what the pool is asked for now."""
    cdef PoolState* pool = slow.pool
    cdef Plan plan
    heap = heap_to_grow(pool, heap, size)
    cdef Sizes sizes = Sizes(0, largest_page_of(pool, heap.number))
    if not slow.is_thorough and pool.kind != PINNED_MEMORY:
        sizes.above = page_size_for(pool, heap.number, size) // OUTGROWN_PAGES
    cdef int status = plan_moves(slow, heap, size, requester, sizes, &plan)
    cdef size_t reserved = pool.counters.reserved_bytes, keep = surplus(reserved, excess_of(pool, &plan))
    # A request that fails anyway releases nothing: the pages would soon be missed.
    if status == OK and keep < reserved and budget_allows(slow, size, surplus(reserved, live_on_card(pool))) == OK:
        status = release_other_sizes(slow, sizes, keep)
        if pool.counters.reserved_bytes > keep:
            sizes.above = 0         # small pages that are still busy can at least be moved
        free(plan.sources)
        plan.sources = NULL
        status = status or plan_moves(slow, heap, size, requester, sizes, &plan)
    first[0] = plan.run
    if status == OK and plan.run == NULL:
        status = carry_out(slow, lane, &plan, size, SIZE_MAX, first)
    free(plan.sources)
    return status


cdef size_t paging_growth_step(PoolState* pool) noexcept nogil:
    return pool.context.granularity


cdef Backing PAGES
PAGES.has_pages = True
PAGES.grow, PAGES.assemble, PAGES.probe = paging_grow, paging_assemble, supply_probe
PAGES.trim, PAGES.give_back = pages_trim, unmap_range
PAGES.releasable_bytes, PAGES.growth_step = whole_page_bytes, paging_growth_step
