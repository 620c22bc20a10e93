# Exchanging the page behind some addresses for another, with its bytes: from the card to the host, or back.
#
# Mapping a host page costs half of what copying it does. So each has a window, a second address that stays mapped, and
# a copy runs between that and the card's page in its place:
#
#     leaving:    copy to the window, then put the host's page in the place of the card's
#     returning:  put the card's page in the place of the host's, then copy from the window
#
# Pages go in groups that take turns on two streams: one is being mapped while another is copied. Each group stalls the
# copies a little, but nothing is copied while the last to leave or the first to return is mapped. So those are small.

cdef size_t GROUP_GROWTH = 8

cdef struct Cargo:                  # what is copied of a page
    Granule* granules
    uintptr_t window                # of the host's page

cdef struct Transit:
    SlowPath* slow
    bint is_leaving
    size_t bytes_done, bytes_left
    void* streams[2]

cdef struct Group:                  # pages that adjoin and are alike
    Page* pages
    Page* others
    Cargo* cargo
    size_t count
    void* stream


cdef inline bint has_copy(Page* page, Page* other) noexcept nogil:
    return page.place != DROPPED and other.place != DROPPED


cdef bint stays_unmapped(PoolState* pool, Page* page) noexcept nogil:
    """A pinned copy cannot be mapped. A parked page need not be, as no work gets past the gate; that saves a third."""
    if page.place == DROPPED or page.place == PARKED and pool.away.parked_behind != NULL:
        return True
    return page.place != ON_CARD and not pool.context.has_host_pages


cdef int transit_install(PoolState* pool, Page* pages, size_t count) noexcept nogil:
    return OK if stays_unmapped(pool, pages) else pages_install(pool, pages, count)


cdef void trade_records(Group* group) noexcept nogil:
    cdef size_t position
    for position in range(group.count):
        group.pages[position], group.others[position] = group.others[position], group.pages[position]


cdef int transit_swap(PoolState* pool, Group* group) noexcept nogil:
    """If it fails, the pages are put back. Should that fail too, they keep their bytes for the next wake."""
    cdef int status = pages_vacate(pool, group.pages, group.count) or transit_install(pool, group.others, group.count)
    if status == OK:
        trade_records(group)
    else:
        transit_install(pool, group.pages, group.count)
    return status


cdef void undo_return(PoolState* pool, Group* group) noexcept nogil:
    """The copy cannot be trusted, so the host's pages are the ones to keep, even if they cannot be mapped now."""
    pages_withdraw(pool, group.pages, group.count)
    trade_records(group)
    transit_install(pool, group.pages, group.count)


cdef int copy_occupied(Context* context, Granule* granules, uintptr_t target, uintptr_t source,
                       void* stream) noexcept nogil:
    cdef size_t unit = context.granularity, first = 0, position
    cdef int code = DRIVER_OK
    for position in range(granules.count + 1):
        if position == granules.count or not granules[position].is_occupied:
            if first < position:
                code = code or context.driver.copy_async(
                    context, target + first * unit, source + first * unit, (position - first) * unit, stream
                )
            first = position + 1
    return code


cdef int transit_copy(Transit* transit, Group* group) noexcept nogil:
    cdef Context* context = &transit.slow.pool.context
    cdef uintptr_t source, target
    cdef size_t position
    cdef int code = DRIVER_OK
    for position in range(group.count):
        source, target = group.pages[position].address, group.cargo[position].window
        if not transit.is_leaving:
            source, target = target, source
        code = code or copy_occupied(context, group.cargo[position].granules, target, source, group.stream)
    return driver_status(code, "cuMemcpyAsync")


cdef int await_copies(Context* context, void* stream) noexcept nogil:
    cdef int code = context.driver.stream_synchronize(context, stream)
    if code != DRIVER_OK:           # they must not outlive their addresses
        context.driver.synchronize(context)
    return driver_status(code, "cuStreamSynchronize")


cdef int transit_finish(Transit* transit, Group* group, int status) noexcept nogil:
    """For a group whose copies have been queued, with that `status`."""
    cdef PoolState* pool = transit.slow.pool
    status = await_copies(&pool.context, group.stream) or status
    if transit.is_leaving:
        return status or transit_swap(pool, group)
    if status != OK:
        undo_return(pool, group)
    return status


cdef int transit_start(Transit* transit, Group* group) noexcept nogil:
    """Pages that it leaves in the group are being copied, and `finish` must follow."""
    cdef PoolState* pool = transit.slow.pool
    cdef bint copies = has_copy(group.pages, group.others)
    cdef bint swaps = not (transit.is_leaving and copies)
    cdef int status = transit_swap(pool, group) if swaps else transit_install(pool, group.pages, group.count)
    if status == OK and copies:
        status = transit_copy(transit, group)
        if status == OK:
            return OK
        transit_finish(transit, group, status)
    group.count = 0
    return status


cdef size_t count_alike(Transit* transit, Page* pages, size_t most) noexcept nogil:
    cdef size_t count = 1, nbytes = pages[0].size, least = transit.slow.pool.cutoffs.transit_bytes
    cdef size_t overlapped = transit.bytes_left // 3 if transit.is_leaving else transit.bytes_done // 2
    cdef size_t enough = min(least + overlapped, GROUP_GROWTH * least)
    while count < most and nbytes < enough and pages[count].address == pages[0].address + nbytes:
        if pages[count].starts_region or pages[count].place != pages.place or pages[count].is_mapped != pages.is_mapped:
            break
        nbytes += pages[count].size
        count += 1
    transit.bytes_done += nbytes
    transit.bytes_left -= nbytes
    return count


cdef void release_replaced(SlowPath* slow, Group* group) noexcept nogil:
    """The card's pages that have left go back to the driver while the next are copied."""
    cdef size_t position
    slow_path_relock(slow)
    for position in range(group.count):
        if group.others[position].place == ON_CARD:
            away_replace(slow.pool, group.pages[position])
            supply_take_back(slow, group.others[position])
            group.others[position].handle = 0
    slow_path_unlock(slow)


cdef int transit_run(Transit* transit, Group rest) noexcept nogil:
    cdef Group group, earlier
    cdef size_t count
    cdef int turn = 0, status = OK, outcome
    earlier.count = 0
    while earlier.count > 0 or (rest.count > 0 and status == OK):
        group = Group(rest.pages, rest.others, rest.cargo, 0, transit.streams[turn])
        if rest.count > 0 and status == OK:
            count = group.count = count_alike(transit, rest.pages, rest.count)
            rest = Group(rest.pages + count, rest.others + count, rest.cargo + count, rest.count - count, NULL)
            status = transit_start(transit, &group)
        outcome = transit_finish(transit, &earlier, OK) if earlier.count > 0 else OK
        if transit.is_leaving:
            release_replaced(transit.slow, &earlier)
        status, earlier, turn = status or outcome, group, 1 - turn
    return status


cdef int transit_exchange(SlowPath* slow, Page* pages, Page* others, size_t count) noexcept nogil:
    """While nothing uses the pages, whose occupied granules are marked. Releases the lock. Swaps `pages[i]` and
    `others[i]` for each exchange that succeeds, so whatever happens, `pages` have the bytes afterwards and `others`
    back nothing. All go the same way, and at least one. A page that is exchanged for a DROPPED one loses its bytes."""
    cdef Context* context = &slow.pool.context
    cdef Transit transit = Transit(slow, others[0].place != ON_CARD, 0, 0, [NULL, NULL])
    cdef Cargo* cargo = <Cargo*>calloc(count, sizeof(Cargo))
    cdef Page* on_host = others if transit.is_leaving else pages
    cdef size_t position
    cdef int turn
    if cargo == NULL:
        return OUT_OF_HOST_MEMORY
    for position in range(count):
        transit.bytes_left += pages[position].size
        if has_copy(&pages[position], &others[position]):
            cargo[position].granules = granules_of(slow.pool, pages[position])
            cargo[position].window = window_of(&slow.pool.host, on_host[position])
    slow_path_unlock(slow)
    cdef int status = create_stream(context, &transit.streams[0]) or create_stream(context, &transit.streams[1])
    status = status or transit_run(&transit, Group(pages, others, cargo, count, NULL))
    for turn in range(2):
        if transit.streams[turn] != NULL:
            context.driver.stream_destroy(context, transit.streams[turn])
    slow_path_relock(slow)
    free(cargo)
    return status


cdef inline int create_stream(Context* context, void** stream) noexcept nogil:
    return driver_status(context.driver.stream_create(context, False, stream), "cuStreamCreate")


cdef int transit_split(SlowPath* slow, Page* page, Page* pieces, size_t count) noexcept nogil:
    """Likewise: puts smaller pages of the card in the place of one. If it fails, that one still has the bytes."""
    cdef PoolState* pool = slow.pool
    cdef Context* context = &pool.context
    cdef void* stream = NULL
    cdef Stray aside = Stray(NULL, 0, 0, 0, 0, False, NULL, 0)
    slow_path_unlock(slow)
    cdef int status = create_stream(context, &stream) or map_aside(slow, page[0], &aside) or pages_vacate(pool, page, 1)
    status = status or pages_install(pool, pieces, count)
    if status == OK:
        code = context.driver.copy_async(context, page.address, aside.address, page.size, stream)
        status = await_copies(context, stream) or driver_status(code, "cuMemcpyAsync")
    if status != OK:
        pages_withdraw(pool, pieces, count)
        pages_install(pool, page, 1)
    if stream != NULL:
        context.driver.stream_destroy(context, stream)
    slow_path_relock(slow)
    stray_give_back(slow, aside)
    return status
