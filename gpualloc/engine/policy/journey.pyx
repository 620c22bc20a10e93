# A journey takes some pages to one place: the card, the host, or nowhere.

cdef enum Errand:
    MOVE                            # the chosen pages
    MOVE_USED                       # of those, as many that have a block as `most` allows
    SPLIT                           # the pages that kept an earlier journey from taking all that was named

cdef struct Journey:
    Choice choice
    Itinerary itinerary
    Errand errand
    int origins                     # a bit for each Place that pages are taken from
    Place goal
    double patience
    size_t most
    Page* pages
    Page* others                    # those that are to take their places: one for each, or else its pieces
    size_t count
    size_t other_count
    size_t nbytes
    size_t unsplit                  # pages that were left out for their other blocks
    bint has_found

cdef Extent every_address = Extent(0, SIZE_MAX)


cdef Journey journey_of(PoolState* pool, Choice choice, int origins, Place goal, double patience) noexcept nogil:
    """The caller frees its itinerary's stops."""
    cdef Journey journey
    memset(&journey, 0, sizeof(Journey))
    journey.choice, journey.itinerary = choice, itinerary_for(pool, &choice)
    journey.origins, journey.goal, journey.patience = origins, goal, patience
    return journey


cdef inline bint is_leaving(Journey* journey) noexcept nogil:
    return journey.goal != ON_CARD


cdef inline Extents named_in(Journey* journey, size_t heap_position) noexcept nogil:
    cdef bint is_whole = journey.itinerary.stops[heap_position // HEAP_COUNT].is_whole
    return Extents(&every_address, 1) if is_whole else journey.choice.named


cdef void journey_add(PoolState* pool, Journey* journey, Page page) noexcept nogil:
    journey.pages[journey.count] = page
    journey.count += 1
    journey.nbytes += page.size
    if journey.errand == SPLIT:
        journey.other_count += cut_by_occupancy(pool, page, journey.others + journey.other_count)
    else:
        page.handle, page.place, page.is_mapped = 0, journey.goal, False
        journey.others[journey.other_count] = page
        journey.other_count += 1


cdef void plan_page(PoolState* pool, Journey* journey, Page page) noexcept nogil:
    journey.has_found = True
    if journey.errand == MOVE_USED and (journey.nbytes + page.size > journey.most or not is_occupied(pool, page)):
        return
    if journey.origins & 1 << page.place:
        journey_add(pool, journey, page)
    elif journey.goal == ASLEEP and is_on_host(page):       # or a spilled one would come home by itself
        away_replace(pool, supply_put_to_sleep(&pool.host, page))


cdef void plan_heap(PoolState* pool, Journey* journey, Heap* heap, Extents named) noexcept nogil:
    cdef Page* listed = journey.pages + journey.count
    cdef bint spares_some = journey.choice.spared.count > 0 or journey.choice.spared_size > 0
    cdef bint may_share = is_leaving(journey) and (named.items != &every_address or spares_some)
    cdef size_t position
    cdef Page page
    if may_share or journey.errand == MOVE_USED:
        mark_occupied(pool, heap, named if may_share else Extents(NULL, 0), &journey.choice)
    for position in range(regions_list_pages(pool, heap, listed)):
        page = listed[position]
        if first_reaching(named, page.address, page.address + page.size) == NULL or not may_move(pool, page):
            continue
        if may_share and is_occupied(pool, page):
            if not page_is_away(page) and frees_named_if_split(pool, page, named):
                journey.unsplit += 1
                if journey.errand == SPLIT:
                    journey_add(pool, journey, page)
        elif journey.errand != SPLIT:
            plan_page(pool, journey, page)


cdef inline bint may_move(PoolState* pool, Page page) noexcept nogil:
    return page.place != ON_CARD or not page_is_held(pool, page)


cdef int journey_plan(PoolState* pool, Journey* journey) noexcept nogil:
    """The caller frees its pages."""
    cdef size_t position, total = 0, pieces = 0
    for position in range(heap_count_of(journey.itinerary)):
        total += regions_list_pages(pool, heap_on(journey.itinerary, position), NULL)
        pieces += heap_on(journey.itinerary, position).reserved // pool.context.granularity
    journey.count = journey.other_count = journey.nbytes = journey.unsplit = 0
    journey.pages = <Page*>malloc((total + (pieces if journey.errand == SPLIT else total) + 1) * sizeof(Page))
    if journey.pages == NULL or journey.itinerary.stops == NULL:
        return OUT_OF_HOST_MEMORY
    journey.others = journey.pages + total
    for position in range(heap_count_of(journey.itinerary)):
        plan_heap(pool, journey, heap_on(journey.itinerary, position), named_in(journey, position))
    return OK


cdef int map_unmapped(SlowPath* slow, Heap* heap) noexcept nogil:
    """The pages that a parking left on the host, and those that the driver once refused to map again."""
    cdef size_t position, count = regions_list_pages(slow.pool, heap, NULL) if heap.away_bytes > 0 else 0
    cdef Page* pages = <Page*>malloc((count + 1) * sizeof(Page))
    cdef int status = OK if pages != NULL else OUT_OF_HOST_MEMORY
    for position in range(regions_list_pages(slow.pool, heap, pages) if count > 0 and status == OK else 0):
        if not pages[position].is_mapped and not stays_unmapped(slow.pool, &pages[position]):
            flight_begin(slow)
            status = pages_install(slow.pool, &pages[position], 1) or status
            flight_end(slow)
            away_replace(slow.pool, pages[position])
    free(pages)
    return status


cdef void journey_relist(PoolState* pool, Journey* journey, BlockState state) noexcept nogil:
    cdef size_t position
    for position in range(heap_count_of(journey.itinerary)):
        away_relist(pool, heap_on(journey.itinerary, position), state)


cdef void seal_off(PoolState* pool, Journey* journey) noexcept nogil:
    """Marks the pages unmapped early, so that no request gets their free ranges while the lock is released."""
    cdef size_t position
    cdef Page page
    for position in range(journey.count):
        page = journey.pages[position]
        page.is_mapped = False
        away_replace(pool, page)
    journey_relist(pool, journey, FREE)
    stacks_leave_fast_path(pool)


cdef void forget_guards(PoolState* pool) noexcept nogil:
    """Of the blocks that are sealed off to be dropped. Debug mode would take their loss for an overrun."""
    cdef Block* block = first_block(pool) if has_flag(pool, DEBUGGING) else NULL
    while block != NULL:
        if block.state == LIVE and block.heap.is_in_transit and block_is_away(block):
            block.is_guarded = False
        block = following_block(pool, block)


cdef int await_device(SlowPath* slow) noexcept nogil:
    """With the gate still open, since there is no telling how long this takes. A capture may have begun by now."""
    cdef uint64_t now = lane_stamp(slow.pool, &slow.pool.anywhere)
    cdef int unfinished = TRY_LATER if slow.gate != NULL else INVALID_STREAM
    return order_await(slow, now) or (OK if now <= slow.pool.order.finished else unfinished)


cdef int make_room(SlowPath* slow, size_t nbytes) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef size_t room = 0
    cdef Appeal appeal = Appeal(pool.context.identity, 0, NULL)
    cdef int status = budget_room(slow, 0, &room)
    if status == OK and room < nbytes:
        status = trim_to(slow, pool.counters.reserved_bytes - min(pool.counters.reserved_bytes, nbytes - room))
    slow.is_thorough = True
    status = status or budget_allows(slow, nbytes, 0)
    if status == OUT_OF_MEMORY and stacks_give_back(pool):
        status = trim_to(slow, 0) or budget_allows(slow, nbytes, 0)
    if status == OUT_OF_MEMORY and slow.device_is_short:
        trim_other_pools(slow)
        while budget_allows(slow, nbytes, 0) == OUT_OF_MEMORY and other_process_gave_way(slow, &appeal):
            pass
        appeal_end(&appeal)
        slow.hidden_room = supply_probe(slow, nbytes) if pool.budget.headroom == 0 else 0
        status = budget_allows(slow, nbytes, 0)
    return status


cdef int move_pages(SlowPath* slow, Journey* journey) noexcept nogil:
    cdef size_t position
    cdef int status = OK if is_leaving(journey) else make_room(slow, journey.nbytes)
    status = status or supply_obtain(slow, journey.others, journey.count) or await_device(slow)
    status = status or gate_hold(slow, journey.patience)
    if status == OK:
        for position in range(heap_count_of(journey.itinerary)):    # no block is added on these pages meanwhile
            mark_occupied(slow.pool, heap_on(journey.itinerary, position), Extents(NULL, 0), &journey.choice)
        status = transit_exchange(slow, journey.pages, journey.others, journey.count)
        gate_release(slow)
    for position in range(journey.count):
        away_replace(slow.pool, journey.pages[position])
    for position in range(journey.count):
        supply_take_back(slow, journey.others[position])
    return status


cdef int split_page(SlowPath* slow, Page* page, Page* pieces, size_t count) noexcept nogil:
    """Enters in the records whichever is in place afterwards."""
    cdef size_t position
    cdef int status = budget_allows(slow, page.size, 0) or supply_obtain(slow, pieces, count)
    status = status or transit_split(slow, page, pieces, count)
    if status != OK:
        away_replace(slow.pool, page[0])
        for position in range(count):
            supply_take_back(slow, pieces[position])
        return OK if status == OUT_OF_MEMORY else status    # it stays whole, and on the card
    away_uncount(slow.pool, page_at(slow.pool, page.heap, page.address))
    for position in range(count):
        away_enter(slow.pool, pieces[position])
    supply_take_back(slow, page[0])
    return OK


cdef int split_pages(SlowPath* slow, Journey* journey) noexcept nogil:
    """One at a time, so that room for one is enough."""
    cdef Page* pieces = journey.others
    cdef size_t position, count
    cdef int status = await_device(slow) or gate_hold(slow, journey.patience)
    cdef bint is_held = status == OK
    for position in range(journey.count):
        count = 1
        while span_of(pieces, count) < journey.pages[position].size:
            count += 1
        if status == OK:
            status = split_page(slow, &journey.pages[position], pieces, count)
        else:
            away_replace(slow.pool, journey.pages[position])
        pieces += count
    if is_held:
        gate_release(slow)
    return status


cdef void gather_stops(SlowPath* slow, Itinerary itinerary) noexcept nogil:
    cdef size_t position
    lanes_poll(slow, NULL)
    for position in range(itinerary.count):
        space_gather(itinerary.stops[position].space)
    for position in range(heap_count_of(itinerary)):
        away_sort_heap(slow.pool, heap_on(itinerary, position))


cdef int shed_idle(SlowPath* slow, Journey* journey) noexcept nogil:
    """No page travels that nobody needs."""
    cdef PoolState* pool = slow.pool
    cdef size_t position
    if is_leaving(journey) and journey.choice.is_everything:
        stacks_give_back(pool)
    cdef int status = lanes_await(slow)
    debug_drain(slow, 0)
    gather_stops(slow, journey.itinerary)
    for position in range(heap_count_of(journey.itinerary) if is_leaving(journey) else 0):
        status = status or pages_trim(slow, heap_on(journey.itinerary, position), 0)
    while pool.away.is_in_transit or pool.chores.flights or pool.debug.inspectors or pool.debug.quarantined_bytes:
        slow_path_nap(slow)
        debug_drain(slow, 0)
    gather_stops(slow, journey.itinerary)   # from here to `seal_off` the lock is held, so the bins stay empty
    return status


cdef void mark_transit(PoolState* pool, Itinerary itinerary, bint is_in_transit) noexcept nogil:
    cdef size_t position
    pool.away.is_in_transit = is_in_transit
    for position in range(heap_count_of(itinerary)):
        heap_on(itinerary, position).is_in_transit = is_in_transit


cdef int journey_make(SlowPath* slow, Journey* journey) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef size_t position
    cdef int status = shed_idle(slow, journey)
    if status != OK:
        return status
    mark_transit(pool, journey.itinerary, True)
    for position in range(0 if is_leaving(journey) else heap_count_of(journey.itinerary)):
        status = map_unmapped(slow, heap_on(journey.itinerary, position)) or status
    journey.pages = NULL
    status = status or journey_plan(pool, journey)
    if status == OK and journey.count > 0:
        if is_leaving(journey):
            seal_off(pool, journey)
        if journey.goal == DROPPED and journey.errand != SPLIT:
            forget_guards(pool)
        status = split_pages(slow, journey) if journey.errand == SPLIT else move_pages(slow, journey)
    mark_transit(pool, journey.itinerary, False)
    journey_relist(pool, journey, STRANDED)
    for position in range(heap_count_of(journey.itinerary)):
        away_sort_heap(pool, heap_on(journey.itinerary, position))
    chores_do(slow)
    free(journey.pages)
    return status
