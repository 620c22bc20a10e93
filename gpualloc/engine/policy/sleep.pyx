cdef inline Choice everything() noexcept nogil:
    return Choice(True, NULL, 0, Extents(NULL, 0), Extents(NULL, 0), 0)


cdef int outwait_captures(SlowPath* slow) noexcept nogil:
    """Another thread's, but not for long: it may be waiting for this one."""
    cdef double deadline = seconds_now() + CAPTURE_PATIENCE
    while not is_quiet(slow, &slow.pool.order.home):
        if seconds_now() > deadline or not order_is_held_up_by_others(slow.pool):
            return OK if is_quiet(slow, &slow.pool.order.home) else INVALID_STREAM
        slow_path_nap(slow)
    return OK


cdef int refuse_exported(Journey* journey) noexcept nogil:
    cdef size_t position
    for position in range(journey.itinerary.count if is_leaving(journey) else 0):
        if journey.itinerary.stops[position].space.tag.exported_bytes > 0:
            return INVALID_ARGUMENT
    return OK


cdef size_t reserved_on(Itinerary itinerary) noexcept nogil:
    cdef size_t position, total = 0
    for position in range(heap_count_of(itinerary)):
        total += heap_on(itinerary, position).reserved
    return total


cdef void mark_tags(Itinerary itinerary, bint are_asleep) noexcept nogil:
    cdef size_t position
    cdef Tag* tag
    for position in range(itinerary.count):
        tag = &itinerary.stops[position].space.tag
        tag.sleeps += are_asleep
        if itinerary.stops[position].is_whole:
            tag.is_asleep = are_asleep


cdef int travel(SlowPath* slow, Journey* journey, size_t* released) noexcept nogil:
    """The pages that can go whole go first, which makes room to split the others. Splitting moves other blocks' bytes,
    and so needs the gate."""
    cdef PoolState* pool = slow.pool
    cdef size_t before = reserved_on(journey.itinerary)
    cdef int status = journey_make(slow, journey)
    if status == OK and journey.unsplit > 0 and slow.gate != NULL:
        journey.errand = SPLIT
        status = journey_make(slow, journey)
        journey.errand = MOVE
        status = status or journey_make(slow, journey)
    supply_end_spike(slow)
    released[0] += surplus(before, reserved_on(journey.itinerary))
    if status == OUT_OF_MEMORY:
        note_shortage(slow, journey.nbytes, not is_leaving(journey) and journey.nbytes <= most_possible(pool))
    return status


cdef int pool_send(PoolState* pool, Choice choice, Place goal, double patience, Outcome* outcome) noexcept nogil:
    cdef SlowPath slow
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return status
    await_unparking(&slow)
    cdef Journey journey = journey_of(pool, choice, 1 << ON_CARD if goal == ASLEEP else ~(1 << goal), goal, patience)
    status = status or outwait_captures(&slow) or refuse_exported(&journey)
    status = status or travel(&slow, &journey, &outcome.released)
    if status == OK or goal == DROPPED and journey.has_found:      # a failure may have dropped some
        mark_tags(journey.itinerary, is_leaving(&journey))
    outcome.has_found |= journey.has_found
    free(journey.itinerary.stops)
    slow_path_end(&slow)
    return status


cdef int travel_parked(SlowPath* slow, int origins, Place goal, size_t* released) noexcept nogil:
    cdef Journey journey = journey_of(slow.pool, everything(), origins, goal, CAPTURE_PATIENCE)
    cdef int status = travel(slow, &journey, released)
    free(journey.itinerary.stops)
    return status


cdef bint maps_host_pages(SlowPath* slow) noexcept nogil:
    """By a journey that moves none. It works on a full card."""
    cdef size_t released = 0
    return travel_parked(slow, 0, ON_CARD, &released) == OK


cdef void end_parking(SlowPath* slow) noexcept nogil:
    """A sleep that had begun before may have made some of the unmapped pages its own."""
    cdef PoolState* pool = slow.pool
    cdef const Gate* gate = pool.away.parked_behind
    pool.away.parked_behind = NULL
    if gate == NULL:
        return
    if pool.host.used_bytes > 0 and slow.can_call and not (maps_host_pages(slow) or maps_host_pages(slow)):
        fprintf(stderr, "gpualloc: the driver refuses to map this job's parked memory, so work on that will fault\n")
    if pool.away.parked_bytes > 0:
        homecoming_expect(pool)
    gate.open()


cdef int pool_park(PoolState* pool, double patience, size_t* released) noexcept nogil:
    """The program stops first, or it would grow again during the seconds that making host pages takes."""
    cdef SlowPath slow
    cdef int status = slow_path_begin(&slow, pool)
    released[0] = 0
    if status == FORKED:
        return status
    if slow.gate == NULL or pool.kind != DEVICE_MEMORY or not pool.backing.has_pages or not pool.context.has_host_pages:
        status = status or INVALID_ARGUMENT
    status = status or gate_hold(&slow, patience)
    if status == OK and pool.away.parked_behind != NULL:
        gate_release(&slow)
    elif status == OK:
        pool.away.parked_behind = slow.gate
        status = travel_parked(&slow, 1 << ON_CARD, PARKED, released)
        if status != OK:
            end_parking(&slow)
    slow_path_end(&slow)
    return status


cdef int pool_unpark(PoolState* pool, bint even_without_room) noexcept nogil:
    cdef SlowPath slow
    cdef size_t released = 0
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return status
    if status != OK and even_without_room:      # this is the last chance to map its pages
        slow_path_end(&slow)
        status = slow_path_begin(&slow, pool)
    if status == OK and pool.away.parked_behind != NULL and not even_without_room:
        status = travel_parked(&slow, 1 << PARKED, ON_CARD, &released)
    if status == OK or even_without_room:
        end_parking(&slow)
    slow_path_end(&slow)
    return status


cdef size_t pool_show_departed(PoolState* pool, void* self,
                               void (*show)(void* self, uintptr_t address, size_t size) noexcept nogil) noexcept nogil:
    if is_forked(pool):
        return pool.away.departures
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef size_t position, departures = pool.away.departures
    cdef Heap* heap = first_heap(pool)
    cdef Page* pages
    while heap != NULL:
        if heap.away_bytes > 0:
            pages = <Page*>malloc(regions_list_pages(pool, heap, NULL) * sizeof(Page))
            departures -= pages == NULL     # so that the caller asks again
            for position in range(regions_list_pages(pool, heap, pages) if pages != NULL else 0):
                if pages[position].place != ON_CARD:
                    show(self, pages[position].address, pages[position].size)
            free(pages)
        heap = next_heap(heap)
    lock_release(ticket)
    return departures
