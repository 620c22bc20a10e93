from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from gpualloc._driver cimport DRIVER_OK, Context
from gpualloc.engine.backing.mapping cimport pages_install, pages_vacate, pages_withdraw
from gpualloc.engine.runtime.failure cimport driver_status, memory_status
from gpualloc.engine.runtime.platform cimport OK, OUT_OF_HOST_MEMORY, OUT_OF_MEMORY
from gpualloc.engine.state cimport DROPPED, ON_CARD, PoolState

cdef struct Transit:
    PoolState* pool
    bint is_leaving
    Page* pages
    Page* others
    Page* aside                     # each exchange's page of the card, at its second address
    uintptr_t base                  # of those addresses
    size_t size
    void* streams[2]

cdef struct Group:                  # pages that adjoin and are alike, with their parts of the transit's arrays
    Page* pages
    Page* others
    Page* aside
    size_t count
    void* stream


cdef inline bint has_copy(Page* page, Page* other) noexcept nogil:
    return page.place != DROPPED and other.place != DROPPED


cdef int install(PoolState* pool, Page* pages, size_t count) noexcept nogil:
    """Dropped pages, and pinned copies, leave their addresses empty."""
    if pages.place == DROPPED or (pages.place != ON_CARD and not pool.context.has_host_pages):
        return OK
    return pages_install(pool, pages, count)


cdef void trade_records(Group* group) noexcept nogil:
    cdef size_t position
    for position in range(group.count):
        group.pages[position], group.others[position] = group.others[position], group.pages[position]


cdef int swap(PoolState* pool, Group* group) noexcept nogil:
    """If it fails, the pages are put back. Should that fail too, they keep their bytes for the next wake."""
    cdef int status = pages_vacate(pool, group.pages, group.count) or install(pool, group.others, group.count)
    if status == OK:
        trade_records(group)
    else:
        install(pool, group.pages, group.count)
    return status


cdef void undo_leaving(PoolState* pool, Group* group) noexcept nogil:
    """The copy cannot be trusted, so the card's pages are the ones to keep, even if they cannot be mapped now."""
    pages_withdraw(pool, group.pages, group.count)
    trade_records(group)
    install(pool, group.pages, group.count)


cdef int copy(Transit* transit, Group* group) noexcept nogil:
    """Between the host's pages, which are the ones in place, and the card's aside."""
    cdef Context* context = &transit.pool.context
    cdef uintptr_t source, target
    cdef size_t position
    cdef int code = DRIVER_OK
    for position in range(group.count):
        source = group.pages[position].address if context.has_host_pages else group.pages[position].handle
        target = group.aside[position].address
        if transit.is_leaving:
            source, target = target, source
        code = code or context.driver.copy_async(context, target, source, group.pages[position].size, group.stream)
    return driver_status(code, "cuMemcpyAsync")


cdef int finish(Transit* transit, Group* group, int status) noexcept nogil:
    """For a group whose copies have been queued, with that `status`."""
    cdef PoolState* pool = transit.pool
    cdef int code = pool.context.driver.stream_synchronize(&pool.context, group.stream)
    if code != DRIVER_OK:           # the copies must not outlive their addresses
        pool.context.driver.synchronize(&pool.context)
    status = status or driver_status(code, "cuStreamSynchronize")
    if not transit.is_leaving:
        status = status or swap(pool, group)
    elif status != OK:
        undo_leaving(pool, group)
    pages_withdraw(pool, group.aside, group.count)
    return status


cdef int start(Transit* transit, Group* group) noexcept nogil:
    """It is to be finished if its pages are then mapped aside."""
    cdef PoolState* pool = transit.pool
    if not has_copy(group.pages, group.others):
        return swap(pool, group)
    cdef int status = pages_install(pool, group.aside, group.count)
    status = status or (swap(pool, group) if transit.is_leaving else install(pool, group.pages, group.count))
    if status != OK:
        pages_withdraw(pool, group.aside, group.count)
        return status
    status = copy(transit, group)
    return finish(transit, group, status) if status != OK else OK


cdef size_t count_alike(PoolState* pool, Page* pages, size_t most) noexcept nogil:
    cdef size_t count = 1, nbytes = pages[0].size
    while count < most and nbytes < pool.cutoffs.transit_bytes and pages[count].address == pages[0].address + nbytes:
        if pages[count].starts_region or pages[count].place != pages.place or pages[count].is_mapped != pages.is_mapped:
            break
        nbytes += pages[count].size
        count += 1
    return count


cdef int run(Transit* transit, size_t count) noexcept nogil:
    cdef Group group, earlier
    cdef size_t first = 0
    cdef int turn = 0, status = OK, outcome
    earlier.count = 0
    while earlier.count > 0 or (first < count and status == OK):
        group = Group(transit.pages + first, transit.others + first, transit.aside + first, 0, transit.streams[turn])
        if first < count and status == OK:
            group.count = count_alike(transit.pool, group.pages, count - first)
            first += group.count
            status = start(transit, &group)
            if status != OK or not group.aside.is_mapped:
                group.count = 0
        outcome = finish(transit, &earlier, OK) if earlier.count > 0 else OK
        status, earlier, turn = status or outcome, group, 1 - turn
    return status


cdef int prepare(SlowPath* slow, Transit* transit, size_t count) noexcept nogil:
    cdef Context* context = &slow.pool.context
    cdef size_t position
    cdef Page* aside
    cdef int status = OK
    for position in range(count):
        if has_copy(&transit.pages[position], &transit.others[position]):
            aside = &transit.aside[position]
            aside[0] = transit.pages[position] if transit.is_leaving else transit.others[position]
            aside.address, aside.is_mapped = transit.size, False
            transit.size += aside.size
    if transit.size > 0:
        status = memory_status(
            context.driver.address_reserve(context, transit.size, &transit.base), "cuMemAddressReserve"
        )
        slow.lacks_addresses = status == OUT_OF_MEMORY
    for position in range(count):
        transit.aside[position].address += transit.base
    for position in range(2):
        status = status or driver_status(
            context.driver.stream_create(context, False, &transit.streams[position]), "cuStreamCreate"
        )
    return status


cdef int transit_exchange(SlowPath* slow, Page* pages, Page* others, size_t count) noexcept nogil:
    cdef Context* context = &slow.pool.context
    cdef Transit transit
    cdef int turn
    memset(&transit, 0, sizeof(Transit))
    transit.pool, transit.pages, transit.others = slow.pool, pages, others
    transit.is_leaving = others[0].place != ON_CARD
    transit.aside = <Page*>calloc(count, sizeof(Page))
    if transit.aside == NULL:
        return OUT_OF_HOST_MEMORY
    cdef int status = prepare(slow, &transit, count) or run(&transit, count)
    for turn in range(2):
        if transit.streams[turn] != NULL:
            context.driver.stream_destroy(context, transit.streams[turn])
    if transit.base != 0:
        context.driver.address_free(context, transit.base, transit.size)
    free(transit.aside)
    return status
