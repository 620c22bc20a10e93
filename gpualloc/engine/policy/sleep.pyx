cdef struct Journey:                # of the chosen spaces' pages to one place
    Choice choice
    Place goal
    Page* pages
    Page* others                    # those that are to take their places
    size_t count
    size_t nbytes


cdef bint is_chosen(Choice choice, Heap* heap) noexcept nogil:
    cdef size_t position
    for position in range(choice.count):
        if choice.spaces[position] == heap.space:
            return True
    return choice.count == 0


cdef bint must_travel(Page page, Place goal) noexcept nogil:
    """A spilled page is as good as asleep."""
    return page.place == ON_CARD if goal == ASLEEP else page.place != goal


cdef size_t list_pages(PoolState* pool, Choice choice, Page* pages) noexcept nogil:
    cdef Heap* heap = first_heap(pool)
    cdef size_t count = 0
    while heap != NULL:
        if is_chosen(choice, heap):
            count += regions_list_pages(pool, heap, pages + count if pages != NULL else NULL)
        heap = next_heap(heap)
    return count


cdef int remap_card_page(SlowPath* slow, Page page) noexcept nogil:
    """For a page of the card that the driver once refused to map again."""
    flight_begin(slow)
    cdef int status = pages_install(slow.pool, &page, 1)
    flight_end(slow)
    journey_replace(slow.pool, page)
    return status


cdef int journey_plan(SlowPath* slow, Journey* journey) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef size_t position, total = list_pages(pool, journey.choice, NULL)
    cdef Page page
    cdef int status = OK
    journey.pages = <Page*>malloc((2 * total + 1) * sizeof(Page))
    if journey.pages == NULL:
        return OUT_OF_HOST_MEMORY
    journey.others = journey.pages + total
    for position in range(list_pages(pool, journey.choice, journey.pages)):
        page = journey.pages[position]
        if must_travel(page, journey.goal):
            journey.pages[journey.count] = page
            page.handle, page.place, page.is_mapped = 0, journey.goal, False
            journey.others[journey.count] = page
            journey.count += 1
            journey.nbytes += page.size
        elif journey.goal == ON_CARD and page_is_away(page):
            status = status or remap_card_page(slow, page)
    return status


cdef void journey_replace(PoolState* pool, Page page) noexcept nogil:
    away_uncount(pool, page_at(pool, page.heap, page.address))
    away_enter(pool, page)


cdef void journey_relist(PoolState* pool, Choice choice, bint are_leaving) noexcept nogil:
    cdef Heap* heap = first_heap(pool)
    while heap != NULL:
        if is_chosen(choice, heap):
            away_relist(pool, heap, FREE if are_leaving else STRANDED)
        heap = next_heap(heap)


cdef void seal_off(PoolState* pool, Journey* journey) noexcept nogil:
    """Marks the pages unmapped early, so that no request gets their free ranges while the lock is released."""
    cdef size_t position
    cdef Page page
    for position in range(journey.count):
        page = journey.pages[position]
        page.is_mapped = False
        journey_replace(pool, page)
    journey_relist(pool, journey.choice, True)
    stacks_leave_fast_path(pool)


cdef void forget_guards(PoolState* pool, Choice choice) noexcept nogil:
    """Or debug mode would take their loss for an overrun."""
    cdef Block* block = first_block(pool) if has_flag(pool, DEBUGGING) else NULL
    while block != NULL:
        if block.state == LIVE and is_chosen(choice, block.heap):
            block.is_guarded = False
        block = following_block(pool, block)


cdef int await_device(SlowPath* slow) noexcept nogil:
    cdef uint64_t now = lane_stamp(slow.pool, &slow.pool.anywhere)
    return order_await(slow, now) or (OK if now <= slow.pool.order.finished else INVALID_STREAM)


cdef int make_room(SlowPath* slow, size_t nbytes) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef size_t room = 0
    cdef int status = budget_room(slow, 0, &room)
    if status == OK and room < nbytes:
        status = trim_to(slow, pool.counters.reserved_bytes - min(pool.counters.reserved_bytes, nbytes - room))
    slow.is_thorough = True
    status = status or budget_allows(slow, nbytes, 0)
    if status == OUT_OF_MEMORY and stacks_give_back(pool):
        status = trim_to(slow, 0) or budget_allows(slow, nbytes, 0)
    if status == OUT_OF_MEMORY and slow.device_is_short:
        trim_other_pools(slow)
        slow.hidden_room = supply_probe(slow, nbytes) if pool.budget.headroom == 0 else 0
        status = budget_allows(slow, nbytes, 0)
    return status


cdef int journey_travel(SlowPath* slow, Journey* journey) noexcept nogil:
    cdef size_t position
    cdef int status = make_room(slow, journey.nbytes) if journey.goal == ON_CARD else OK
    status = status or supply_obtain(slow, journey.others, journey.count) or await_device(slow)
    if status == OK:
        slow_path_unlock(slow)
        status = transit_exchange(slow, journey.pages, journey.others, journey.count)
        slow_path_relock(slow)
    for position in range(journey.count):
        journey_replace(slow.pool, journey.pages[position])
    for position in range(journey.count):
        supply_take_back(slow, journey.others[position])
    return status


cdef int shed_idle(SlowPath* slow, Journey* journey) noexcept nogil:
    """No page travels that nobody needs."""
    cdef PoolState* pool = slow.pool
    cdef Heap* heap = first_heap(pool) if journey.goal != ON_CARD else NULL
    if journey.goal != ON_CARD and journey.choice.count == 0:
        stacks_give_back(pool)
    cdef int status = lanes_await(slow)
    debug_drain(slow, 0)
    lanes_gather(slow, NULL)
    away_sort(pool)
    while heap != NULL and status == OK:
        status = pages_trim(slow, heap, 0) if is_chosen(journey.choice, heap) else OK
        heap = next_heap(heap)
    while pool.away.is_in_transit or pool.chores.flights or pool.debug.inspectors or pool.debug.quarantined_bytes:
        slow_path_nap(slow)
        debug_drain(slow, 0)
    lanes_gather(slow, NULL)        # from here to `seal_off` the lock is held, so the bins stay empty
    away_sort(pool)
    return status


cdef int refuse_exported(PoolState* pool, Journey* journey) noexcept nogil:
    cdef Heap* heap = first_heap(pool) if journey.goal != ON_CARD else NULL
    while heap != NULL and not (heap.space.tag.exported_bytes > 0 and is_chosen(journey.choice, heap)):
        heap = next_heap(heap)
    return OK if heap == NULL else INVALID_ARGUMENT


cdef void mark_transit(PoolState* pool, Choice choice, bint is_in_transit) noexcept nogil:
    cdef Heap* heap = first_heap(pool)
    pool.away.is_in_transit = is_in_transit
    while heap != NULL:
        heap.is_in_transit = is_in_transit and is_chosen(choice, heap)
        heap = next_heap(heap)


cdef int journey_send(SlowPath* slow, Journey* journey) noexcept nogil:
    cdef PoolState* pool = slow.pool
    if not is_quiet(slow, &pool.order.home):
        return INVALID_STREAM
    cdef int status = shed_idle(slow, journey) or refuse_exported(pool, journey)
    if status != OK:
        return status
    mark_transit(pool, journey.choice, True)
    status = journey_plan(slow, journey)
    if status == OK and journey.count > 0:
        if journey.goal != ON_CARD:
            seal_off(pool, journey)
        if journey.goal == DROPPED:
            forget_guards(pool, journey.choice)
        status = journey_travel(slow, journey)
    mark_transit(pool, journey.choice, False)
    journey_relist(pool, journey.choice, False)
    away_sort(pool)
    chores_do(slow)
    supply_end_spike(slow)
    free(journey.pages)
    return status


cdef size_t reserved_by(PoolState* pool, Choice choice) noexcept nogil:
    cdef size_t total = 0
    cdef Heap* heap = first_heap(pool)
    while heap != NULL:
        total += heap.reserved if is_chosen(choice, heap) else 0
        heap = next_heap(heap)
    return total


cdef void mark_tags(PoolState* pool, Choice choice, bint are_asleep) noexcept nogil:
    cdef Space* space = &pool.space
    while space != NULL:
        if is_chosen(choice, &space.heaps[0]):
            space.tag.is_asleep = are_asleep
            space.tag.sleeps += are_asleep
        space = space.tag.next


cdef int pool_send(PoolState* pool, Choice choice, Place goal, size_t* released) noexcept nogil:
    cdef SlowPath slow
    cdef Journey journey = Journey(choice, goal, NULL, NULL, 0, 0)
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return status
    cdef size_t before = reserved_by(pool, choice)
    status = status or journey_send(&slow, &journey)
    if status == OK:
        mark_tags(pool, choice, goal != ON_CARD)
    released[0] = before - min(before, reserved_by(pool, choice))
    if status == OUT_OF_MEMORY:
        note_shortage(&slow, journey.nbytes, goal == ON_CARD and journey.nbytes <= most_possible(pool))
    slow_path_end(&slow)
    return status


cdef int pool_sleep(PoolState* pool, Choice choice, bint keeps_bytes, size_t* released) noexcept nogil:
    return pool_send(pool, choice, ASLEEP if keeps_bytes else DROPPED, released)


cdef int pool_wake(PoolState* pool, Choice choice) noexcept nogil:
    cdef size_t released
    return pool_send(pool, choice, ON_CARD, &released)


cdef size_t pool_show_departed(PoolState* pool, void* self,
                               void (*show)(void* self, uintptr_t address, size_t size) noexcept nogil) noexcept nogil:
    if is_forked(pool):
        return pool.away.departures
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef Choice everything = Choice(NULL, 0)
    cdef Page* pages = <Page*>malloc((list_pages(pool, everything, NULL) + 1) * sizeof(Page))
    cdef size_t position, departures = pool.away.departures - (pages == NULL)    # so that the caller asks again
    for position in range(list_pages(pool, everything, pages) if pages != NULL else 0):
        if pages[position].place != ON_CARD:
            show(self, pages[position].address, pages[position].size)
    lock_release(ticket)
    free(pages)
    return departures
