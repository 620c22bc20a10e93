# What goes back to the driver. Deciding that takes the lock, and doing it does not, so the one queues and the other
# works the queue off. Whatever the driver refuses stays queued, and is tried again by the next miss or trim.


cdef inline void flight_begin(SlowPath* slow) noexcept nogil:
    """Before calls that map, release or pin, which must not hold up other threads' hits. The caller has set apart the
    ranges that it works on, and counted its bytes as reserved."""
    slow.pool.chores.flights += 1
    while slow.pool.chores.is_granting:
        slow_path_nap(slow)
    slow_path_unlock(slow)


cdef inline void flight_end(SlowPath* slow) noexcept nogil:
    slow_path_relock(slow)
    slow.pool.chores.flights -= 1


cdef void flights_await(SlowPath* slow) noexcept nogil:
    while slow.pool.chores.flights > 0:
        slow_path_nap(slow)


cdef inline bint has_no_page(Block* block) noexcept nogil:
    """None that is the heap's to use."""
    return block.state in (HOLE, FILLING, RETIRING, RELEASING)


cdef inline size_t reserved_after_chores(PoolState* pool) noexcept nogil:
    return pool.counters.reserved_bytes - pool.chores.releasing_bytes


cdef void chores_add(PoolState* pool, Block* block, BlockState state, bint is_in_use) noexcept nogil:
    """Queues an unlisted range. Unmapping does not wait for kernels, so one that any may still use waits for a fence.
    The host's memory always does: its frees have waited only for the streams that were named."""
    cdef Chores* chores = &pool.chores
    block.state, block.lane = state, NULL
    if not is_in_use and (pool.space.reuses_in_order or not pool.backing.has_pages):
        block.next, chores.due = chores.due, block
        return
    block.freed_at, block.next = lane_stamp(pool, &pool.anywhere), NULL
    chores.waiting_bytes += block.size
    if chores.oldest_waiting == NULL:
        chores.oldest_waiting = block
    else:
        chores.newest_waiting.next = block
    chores.newest_waiting = block


cdef void chores_release(PoolState* pool, Block* block, Page page) noexcept nogil:
    """Queues a finished range that is just that page. It counts as reserved until the driver has it back."""
    away_uncount(pool, page)
    pool.chores.releasing_bytes += page.size if page.place == ON_CARD else 0
    chores_add(pool, block, RELEASING, False)


cdef inline bint is_mapped_release(PoolState* pool, Block* block) noexcept nogil:
    return block.state == RELEASING and page_at(pool, block.heap, block.address).is_mapped


cdef int unmap_due(SlowPath* slow, Block* first) noexcept nogil:
    """With a page go those that follow it in the queue and in addresses, as one call is quicker. They stay queued."""
    cdef PoolState* pool = slow.pool
    cdef Block* last = first
    cdef Page page
    while first.state == RELEASING and last.after == pool.chores.due and is_mapped_release(pool, last.after):
        last, pool.chores.due = last.after, last.after.next
    cdef size_t size = last.address + last.size - first.address
    flight_begin(slow)
    cdef int status = unmap(pool, first.address, size)
    flight_end(slow)
    while last != first:
        page = page_at(pool, last.heap, last.address)
        page.is_mapped = status != OK
        page_note(pool, page)
        last.next, pool.chores.due = pool.chores.due, last
        last = last.before
    return status


cdef int unmap_range(SlowPath* slow, Block* block) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Page page = card_page(block.heap, 0, block.address, block.size)
    if block.state == RELEASING:
        page = page_at(pool, block.heap, block.address)
    cdef int status = unmap_due(slow, block) if page.is_mapped else OK
    if status != OK:
        block.next, pool.chores.due = pool.chores.due, block
        return status
    pool.chores.releasing_bytes -= page.size if block.state == RELEASING and page.place == ON_CARD else 0
    regions_list_hole(pool, block)
    return supply_take_back(slow, page)


cdef void stray_add(PoolState* pool, Stray stray) noexcept nogil:
    """It is lost only if the host has no memory left for this note either."""
    cdef Stray* kept = <Stray*>malloc(sizeof(Stray))
    if kept != NULL:
        kept[0] = stray
        kept.next, pool.chores.strays = pool.chores.strays, kept


cdef int stray_undo(PoolState* pool, Stray* stray) noexcept nogil:
    """Without the lock. Zeroes the parts that the driver has taken."""
    cdef Context* context = &pool.context
    cdef int status = OK
    if stray.mapped_bytes:
        status = unmap(pool, stray.address, stray.mapped_bytes)
        stray.mapped_bytes *= status != OK
    if stray.reserved_bytes and status == OK:
        status = driver_status(context.driver.address_free(context, stray.address, stray.reserved_bytes),
                               "cuMemAddressFree")
        stray.reserved_bytes *= status != OK
    if stray.page and not stray.is_pinned_copy:
        return status or driver_status(context.driver.page_release(context, stray.page), "cuMemRelease")
    if stray.page and not has_flag(pool, LOST_CONTEXT):     # that took its allocations along
        return status or driver_status(context.driver.free(context, PINNED_MEMORY, stray.page), "cuMemFreeHost")
    return status


cdef int stray_give_back(SlowPath* slow, Stray stray) noexcept nogil:
    """Now, without the lock; or else later."""
    page_recall(slow, stray.page)
    flight_begin(slow)
    cdef int status = stray_undo(slow.pool, &stray)
    flight_end(slow)
    if status != OK:
        stray_add(slow.pool, stray)
    elif stray.heap != NULL:
        stray.heap.loose_bytes -= stray.page_bytes
        budget_release(slow.pool, stray.heap, stray.page_bytes)
    return status


cdef int chores_do(SlowPath* slow) noexcept nogil:
    """Releases the lock meanwhile."""
    cdef Chores* chores = &slow.pool.chores
    cdef Block* block
    cdef Stray stray
    cdef bint is_release
    cdef int status = OK
    while chores.oldest_waiting != NULL and chores.oldest_waiting.freed_at <= slow.pool.order.finished:
        block, chores.oldest_waiting = chores.oldest_waiting, chores.oldest_waiting.next
        chores.waiting_bytes -= block.size
        block.next, chores.due = chores.due, block
    while chores.strays != NULL and status == OK:
        stray = chores.strays[0]
        free(chores.strays)
        chores.strays = stray.next
        status = stray_give_back(slow, stray)
    while chores.due != NULL and status == OK:
        block, chores.due = chores.due, chores.due.next
        is_release = block.state == RELEASING
        chores.releasers += is_release
        status = slow.pool.backing.give_back(slow, block)
        chores.releasers -= is_release
    return status


cdef int chores_do_all(SlowPath* slow) noexcept nogil:
    """For a caller that needs the bytes: those in other threads' hands too, and on an idle device those that wait for a
    fence."""
    if slow.pool.chores.oldest_waiting != NULL and slow.pool.chores.releasing_bytes > 0:
        order_is_idle(slow)
    cdef int status = chores_do(slow)
    while status == OK and slow.pool.chores.releasers > 0:
        slow_path_nap(slow)
        status = chores_do(slow)
    return status
