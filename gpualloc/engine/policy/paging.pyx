# How the paged backing serves a request that fits no free range: which pages it moves, makes and gives back.

cdef size_t WORTH_PASSING = 16 * MIB        # fewer idle bytes would only go back and forth between the heaps
cdef size_t BYTES_WORTH_A_CALL = 2 * MIB    # of two plans, one may map a page more to spare this many new bytes
cdef size_t PAGES_WORTH_A_CALL = 8          # of a request that pays for one more, so as to share none with the next
cdef size_t WASTE_IN_FULL_POOL = 64         # large pages that waste this part of the limit or the card are replaced
cdef int PAUSES_AFTER_FAILURE = 25          # there is one chance to see them finished, and the failure cost far more


cdef inline size_t pages_in(size_t nbytes, size_t page_size) noexcept nogil:
    return (nbytes + page_size - 1) // page_size


cdef inline size_t page_size_in(PoolState* pool, Heap* heap, size_t size) noexcept nogil:
    """Asks about the default space's heap of that class, since that space keeps the whole pool's demand."""
    return page_size_for(pool, &pool.space.heaps[heap.number], size)


cdef int carry_out(SlowPath* slow, Lane* lane, Plan* plan, size_t size, size_t most, Block** first) noexcept nogil:
    """The last new page reaches beyond the request, for later ones, as far as the slack or half a page allows.

    That of a long request ends with it. A page that two blocks share is pinned by either, and on a full card those
    pages are most of what is lost.
    """
    cdef PoolState* pool = slow.pool
    cdef Space* space = &pool.space
    cdef size_t page_size = page_size_in(pool, plan.heap, size), least = plan_fresh_bytes(plan)
    cdef size_t ample = max(page_size // 2, budget_slack(pool, plan.heap),
                            surplus(space.former_demand, pool.counters.reserved_bytes))
    ample = max(least, min(ample, budget_short_of_end(pool))) if least < PAGES_WORTH_A_CALL * page_size else least
    cdef size_t fresh = min(pages_in(least, page_size) * page_size, ample - ample % pool.context.granularity,
                            plan.hole.size - plan.moved)
    if fresh > most:
        return OUT_OF_MEMORY
    cdef int status = budget_allows(slow, fresh, 0)
    if status == OUT_OF_MEMORY and slow.is_thorough and least < fresh:
        fresh = least
        status = budget_allows(slow, fresh, 0)
    status = status or pages_carry_out(slow, lane, plan, fresh, page_size, first)
    if status == OK:
        space.repeated_moves += plan.moved
        page_credit_spend(pool, space, plan.source_count + pages_in(fresh, page_size))
    return status


cdef inline Requester mover_for(SlowPath* slow, Requester requester) noexcept nogil:
    """Moving a busy page takes an event on the lane, even if the page is the lane's own."""
    return requester if slow.can_wait else Requester(NULL, False)


cdef int plan_moves(SlowPath* slow, Heap* heap, size_t size, Requester requester, size_t margin,
                    Plan* plan) noexcept nogil:
    cdef int status = plan_placement(slow, heap, size, requester, margin, plan)
    if status == OK and plan.run == NULL and not plan_sources(slow, heap, mover_for(slow, requester), SIZE_MAX, plan):
        return OUT_OF_HOST_MEMORY
    return status


cdef bint is_cramped(PoolState* pool, Plan* plan) noexcept nogil:
    """Whether it may need new pages only because the idle ones are too large for the rest of its hole."""
    if plan.run != NULL or plan_fresh_bytes(plan) == 0:
        return False
    return plan.hole.size - plan.moved < largest_page_of(pool, plan.heap)


cdef int plan_in(SlowPath* slow, Heap* heap, size_t size, Requester requester, bint moves, Plan* plan) noexcept nogil:
    if not moves:
        return plan_placement(slow, heap, size, requester, 0, plan)
    cdef Plan roomier
    cdef int status = plan_moves(slow, heap, size, requester, 0, plan)
    if status == OK and is_cramped(slow.pool, plan):
        if plan_moves(slow, heap, size, requester, largest_page_of(slow.pool, heap), &roomier) == OK:
            if roomier.run != NULL or plan_fresh_bytes(&roomier) < plan_fresh_bytes(plan):
                plan[0], roomier = roomier, plan[0]
        free(roomier.sources)
    return status


cdef double price_of(PoolState* pool, Plan* plan, size_t size) noexcept nogil:
    """Moves only settle a tie. New pages in a finer heap would displace coarse ones, and make later moves dearer."""
    if plan.run != NULL:
        return 0
    cdef size_t fresh = plan_fresh_bytes(plan)
    cdef size_t pages = pages_in(fresh, page_size_in(pool, plan.heap, size))
    return pages + fresh // BYTES_WORTH_A_CALL + plan.source_count / (plan.source_count + 1.0)


cdef int plan_best(SlowPath* slow, Heap* heap, size_t size, Requester requester, bint moves, Plan* plan) noexcept nogil:
    """In `heap`, or in the huge one if that costs less. Whatever it returns, the caller frees the sources."""
    cdef Heap* huge = &heap.space.heaps[<int>HUGE_HEAP]
    cdef Plan other
    cdef int status = plan_in(slow, heap, size, requester, moves, plan)
    if status != OK or plan.run != NULL or not may_be_huge(heap.space, size) or heap == huge:
        return status
    if huge.reserved == 0 and page_size_in(slow.pool, huge, size) <= HUGE_LEAST:
        return OK
    if plan_in(slow, huge, size, requester, moves, &other) == OK:
        if price_of(slow.pool, &other, size) < price_of(slow.pool, plan, size):
            plan[0], other = other, plan[0]
    free(other.sources)
    return OK


cdef int paging_grow(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester, size_t most,
                     Block** first) noexcept nogil:
    """Each sets `first` to the start of a run of at least `size` bytes that suits `requester`. With at most `most`
    bytes of new pages, and no others."""
    cdef Plan plan
    if most < slow.pool.context.granularity:
        return OUT_OF_MEMORY
    cdef int status = plan_best(slow, heap, size, requester, False, &plan)
    first[0] = plan.run
    return carry_out(slow, lane, &plan, size, most, first) if status == OK and plan.run == NULL else status


cdef int paging_mend(SlowPath* slow, Heap* heap, Lane* lane, size_t size) noexcept nogil:
    """Closes a gap in a ring, as far as the slack and the idle pages at its end allow. Lack of memory is no failure."""
    cdef Plan plan
    cdef Block* first
    cdef size_t room = min(budget_slack(slow.pool, heap), surplus(slow.pool.limit, slow.pool.counters.reserved_bytes))
    cdef int status = OK
    if live_on_card(slow.pool) + size >= slow.pool.space.demand:    # the room is the request's own, and it may fail
        room = 0
    if plan_mending(slow, heap, room - room % slow.pool.context.granularity, &plan) and plan.needed > 0:
        status = carry_out(slow, lane, &plan, plan.needed, SIZE_MAX, &first)
    elif plan.run != NULL:          # that makes room for smaller pages at the next miss
        status = release_from(slow, plan.run, slow.pool.counters.reserved_bytes - 1, Sizes(0, SIZE_MAX))
        status = status or regions_unmap_retired(slow)
    free(plan.sources)
    return OK if status == OUT_OF_MEMORY else status


cdef size_t excess_of(PoolState* pool, Plan* plan) noexcept nogil:
    """The new bytes that the slack does not cover."""
    return surplus(plan_fresh_bytes(plan), budget_slack(pool, plan.heap))


cdef int plan_with_idle_pages(SlowPath* slow, Heap* heap, size_t size, Requester requester, Plan* plan) noexcept nogil:
    """Plans to take idle pages from every other heap and space too, from the heaps with the largest pages first."""
    cdef Space* space
    cdef Heap* other
    cdef int number, status = plan_best(slow, heap, size, requester, True, plan)
    for number in reversed(range(HEAP_COUNT if status == OK and plan.run == NULL else 0)):
        space = &slow.pool.space
        while space != NULL:
            other, space = &space.heaps[number], space.next_backed
            if other != plan.heap and is_worth_passing(slow, other, plan) and not plan_sources(
                slow, other, mover_for(slow, requester), largest_page_of(slow.pool, plan.heap), plan
            ):
                return OUT_OF_HOST_MEMORY
    return status


cdef inline bint is_worth_passing(SlowPath* slow, Heap* other, Plan* plan) noexcept nogil:
    return slow.is_thorough or (other.reserved > WORTH_PASSING and excess_of(slow.pool, plan) > 0)


cdef Heap* next_coarser(Heap* heap, Heap* taker) noexcept nogil:
    """From `heap` on, one whose pages may be too large for `taker`."""
    # The small heap grows by so little at a time that breaking a large page for it would be wasted work.
    cdef int finest = HUGE_HEAP if taker.number == SMALL_HEAP else taker.number + 1
    while heap != NULL and (heap.number < finest or heap.reserved == 0):
        heap = next_heap(heap)
    return heap


cdef bint exchanges_pages(SlowPath* slow, Plan* plan, size_t size) noexcept nogil:
    """Whether the plan's heap should get new pages in place of idle ones that are too large to move there."""
    if plan.run != NULL or next_coarser(first_heap(slow.pool), plan.heap) == NULL or excess_of(slow.pool, plan) == 0:
        return False
    cdef size_t idle = surplus(slow.pool.counters.reserved_bytes, live_on_card(slow.pool))
    return budget_allows(slow, size, idle) == OK        # or the request fails anyway, and the pages are soon missed


cdef int release_coarser_than(SlowPath* slow, Heap* heap, size_t nbytes) noexcept nogil:
    cdef size_t keep = surplus(slow.pool.counters.reserved_bytes, nbytes), spared = largest_page_of(slow.pool, heap)
    cdef Heap* other = next_coarser(first_heap(slow.pool), heap)
    cdef int status = OK
    lanes_gather(slow, NULL)        # only finished pages can be released
    while other != NULL and status == OK:
        status = pages_release(slow, other, keep, Sizes(spared, SIZE_MAX), sweep_of(slow))
        other = next_coarser(next_heap(other), heap)
    return status


cdef size_t bytes_to_replace(SlowPath* slow, Plan* plan, size_t outgrown) noexcept nogil:
    """Of the plan's sources, those pages that are so small that one new page would stand for several."""
    cdef size_t position, nbytes = 0
    for position in range(plan.source_count if not slow.is_thorough else 0):
        if plan.sources[position].page.size <= outgrown and plan.sources[position].page.heap == plan.heap:
            nbytes += plan.sources[position].page.size
    if nbytes <= outgrown or budget_allows(slow, plan_fresh_bytes(plan), 0) != OK:  # or the request may yet fail
        return 0
    return nbytes


cdef void gather_from_idle_lanes(SlowPath* slow, int pauses) noexcept nogil:
    """Only finished pages can be released, and even an idle stream takes a moment to pass its event."""
    lanes_gather(slow, NULL)
    for _ in range(pauses):
        slow_path_pause(slow)
    lanes_gather(slow, NULL)


cdef int release_outgrown(SlowPath* slow, Heap* heap, size_t nbytes, size_t outgrown) noexcept nogil:
    gather_from_idle_lanes(slow, 1)
    cdef size_t keep = surplus(slow.pool.counters.reserved_bytes, nbytes)
    return pages_release(slow, heap, keep, Sizes(0, outgrown), sweep_of(slow))


cdef int plan_again(SlowPath* slow, Heap* heap, size_t size, Requester requester, Plan* plan) noexcept nogil:
    """After pages have been released, which leaves the plan's sources stale."""
    free(plan.sources)
    return plan_with_idle_pages(slow, heap, size, requester, plan)


cdef int paging_assemble(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester,
                         Block** first) noexcept nogil:
    """With idle pages, and new ones for the rest."""
    cdef Plan plan
    cdef int status = plan_with_idle_pages(slow, heap, size, requester, &plan)
    cdef size_t outgrown = page_size_outgrown(slow.pool, &slow.pool.space.heaps[plan.heap.number], size)
    cdef size_t replaced = bytes_to_replace(slow, &plan, outgrown) if status == OK and not lane.is_graph else 0
    if replaced > 0:
        status = release_outgrown(slow, plan.heap, replaced, outgrown) or plan_again(slow, heap, size, requester, &plan)
    if status == OK and plan.run == NULL and plan_fresh_bytes(&plan) > 0:
        page_waste_note(slow.pool, plan.heap, plan.moved + plan.below + plan.above)
    if status == OK and exchanges_pages(slow, &plan, size):
        status = release_coarser_than(slow, plan.heap, excess_of(slow.pool, &plan))
        status = status or plan_again(slow, heap, size, requester, &plan)
    first[0] = plan.run
    if status == OK and plan.run == NULL:
        status = carry_out(slow, lane, &plan, size, SIZE_MAX, first)
    free(plan.sources)
    return status


cdef size_t waste_in_huge_pages(PoolState* pool) noexcept nogil:
    cdef Heap* heap = first_heap(pool)
    cdef size_t waste = 0
    cdef Cursor cursor
    cdef Block* block
    while heap != NULL:
        block = cursor_start(&cursor, heap, 0) if heap.number == HUGE_HEAP else NULL
        while block != NULL:
            waste += block.size - whole_page_bytes(pool, block)
            block = cursor_advance(&cursor)
        heap = next_heap(heap)
    return waste


cdef void paging_note_failure(PoolState* pool, size_t size) noexcept nogil:
    """A program that has run out frees its step and tries again with a little less. If the bytes did fit, and large
    pages wasted much, those that are idle by the next request are released then, and small ones take their place."""
    cdef size_t bound = min(pool.limit, pool.available)
    cdef size_t waste = waste_in_huge_pages(pool) if live_on_card(pool) + size <= bound else 0
    page_refusal_note(pool)
    pool.space.relieved_at = surplus(live_on_card(pool), waste)
    set_flag(pool, WASTEFUL_PAGES, waste > bound // WASTE_IN_FULL_POOL)


cdef int paging_recover(SlowPath* slow, Lane* lane) noexcept nogil:
    """Under WASTEFUL_PAGES, which it ends."""
    cdef PoolState* pool = slow.pool
    set_flag(pool, WASTEFUL_PAGES, False)
    if lane.is_graph or live_on_card(pool) > pool.space.relieved_at:
        return OK
    pool.space.former_demand = max(pool.space.former_demand, pool.space.refused_demand)     # so new pages are small
    gather_from_idle_lanes(slow, PAUSES_AFTER_FAILURE)
    return release_coarser_than(slow, &pool.space.heaps[<int>LARGE_HEAP], SIZE_MAX)
