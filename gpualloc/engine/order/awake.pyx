# Which lanes are awake. A miss polls only those, and only those have a cache, so that a stream with nothing pending
# costs no time and little memory, however many there are.


cdef inline bint lane_defers_events(Lane* lane) noexcept nogil:
    """Memory that the host touches is reused only once finished, which an event recorded at the free shows soonest."""
    return lane.attached > 0 and lane.space.reuses_in_order


cdef Lane* lane_open(Space* space, PoolState* pool, void* stream) noexcept nogil:
    """NULL without host memory."""
    cdef Lane* lane = pool.spare_lanes
    if lane != NULL:
        pool.spare_lanes = lane.next
    else:
        lane = <Lane*>calloc(1, sizeof(Lane))
        if lane == NULL:
            return NULL
        lane.clock = 1
        lane.pool = pool
        lane.next_made = pool.legacy.next_made
        pool.legacy.next_made = lane
    lane.stream = stream
    lane.space = space
    lane.is_graph = space.backing == BORROWED
    lane_wake(lane)
    return lane


cdef void lane_wake(Lane* lane) noexcept nogil:
    if not lane.is_awake:
        lane.is_awake = True
        lane.next = lane.space.lanes
        lane.space.lanes = lane
        lane.space.lane_count += 1


cdef void lane_attach(Lane* lane, int change) noexcept nogil:
    lane_wake(lane)                 # only lanes that are awake are ever retired
    lane.attached += change
    lane.frees_inline = lane.cache != NULL and lane_defers_events(lane)


cdef bint lane_equip(Lane* lane) noexcept nogil:
    """Wakes it and gives it a cache; False without host memory."""
    if lane.cache == NULL:
        lane.cache = <Cache*>calloc(1, sizeof(Cache))
        lane_attach(lane, 0)
    return lane.cache != NULL


cdef Cache* lane_equip_for(Lane* lane, Space* space) noexcept nogil:
    """The same for any space; or NULL."""
    cdef Cache** caches = lane.other_caches
    if not lane_equip(lane) or space.number == 0:
        return lane.cache
    if lane.other_count < space.number:
        caches = <Cache**>realloc(caches, space.number * sizeof(Cache*))
        if caches == NULL:
            return NULL
        lane.other_caches = caches
        while lane.other_count < space.number:
            caches[lane.other_count] = NULL
            lane.other_count += 1
    if caches[space.number - 1] == NULL:
        caches[space.number - 1] = <Cache*>calloc(1, sizeof(Cache))
    return caches[space.number - 1]


cdef void lane_unequip(Lane* lane) noexcept nogil:
    """Its caches must be empty."""
    cdef size_t position
    for position in range(lane.other_count):
        free(lane.other_caches[position])
    free(lane.other_caches)
    lane.other_caches, lane.other_count = NULL, 0
    free(lane.cache)
    lane.cache = NULL
    lane.frees_inline = False


cdef void lane_retire(PoolState* pool, Lane* lane) noexcept nogil:
    """Makes it a spare. Old fences may still name it, so they must read as finished whichever stream it serves next."""
    table_remove(&pool.lanes_by_stream, &lane.by_stream)
    lane.finished = lane.recorded = lane.clock
    lane.clock += 1
    lane.next = pool.spare_lanes
    pool.spare_lanes = lane


cdef void lanes_put_to_sleep(PoolState* pool, Lane* spared) noexcept nogil:
    """Right after they have been settled. Those that woke last stay awake: they are the likeliest to be used again, and
    waking takes microseconds."""
    cdef Lane** link = &pool.space.lanes
    cdef Lane* lane
    cdef size_t unused = 0, quiet = 0
    cdef bint is_unused, stays
    while link[0] != NULL:
        lane = link[0]
        is_unused = lane.blocks == 0 and lane.uses == 0 and lane.attached == 0
        stays = lane == spared or lane == &pool.legacy or lane.pins or lane.mark_count or not lane_has_caught_up(lane)
        if not stays and not lane.is_graph:
            unused += is_unused
            quiet += not is_unused
            stays = unused <= pool.cutoffs.unused_lanes if is_unused else quiet <= pool.cutoffs.quiet_lanes
        if stays:
            link = &lane.next
            continue
        link[0] = lane.next
        lane.is_awake = False
        pool.space.lane_count -= 1
        lane_unequip(lane)
        if is_unused:
            lane_retire(pool, lane)
    pool.lanes_after_tidy = pool.space.lane_count


cdef void lanes_destroy(SlowPath* slow) noexcept nogil:
    cdef Context* context = &slow.pool.context
    cdef Lane* lane = &slow.pool.legacy
    cdef Lane* following
    cdef int position
    while lane != NULL:
        for position in range(MARK_COUNT):
            if lane.marks[position].event != NULL and slow.can_call:
                context.driver.event_destroy(context, lane.marks[position].event)
        following = lane.next_made
        lane_unequip(lane)
        if lane != &slow.pool.legacy:
            free(lane)
        lane = following
