# Debug mode: guard bytes behind each block, and a quarantine in which freed blocks must keep their poison.
# Everything here waits on the host, and so releases the lock. Blocks that a capture touches go unchecked.

cdef enum:
    GUARD_BYTES = 256

cdef enum:
    GUARD = 0xFD
    POISON = 0xFF                   # a NaN in every floating-point format
    INTACT = -1

cdef size_t QUARANTINE_BYTES = 64 * MIB
cdef size_t READ_BYTES = 4 * MIB
cdef const char* UNKNOWN_SITE = "an unknown line"


cdef void begin_inspection(SlowPath* slow) noexcept nogil:
    """No page goes to sleep meanwhile."""
    slow.pool.debug.inspectors += 1
    slow_path_unlock(slow)


cdef void end_inspection(SlowPath* slow) noexcept nogil:
    slow_path_relock(slow)
    slow.pool.debug.inspectors -= 1


cdef int finish_work(Context* context, void* stream) noexcept nogil:
    """Work that stayed queued would write to memory that is no longer its own, so a wait that fails is tried again."""
    return context.driver.stream_synchronize(context, stream) and context.driver.stream_synchronize(context, stream)


cdef bint debug_fill(SlowPath* slow, uintptr_t address, size_t size, uint8_t value, void* stream) noexcept nogil:
    cdef Context* context = &slow.pool.context
    begin_inspection(slow)
    cdef int code = context.driver.fill_async(context, address, value, 1, size, stream)
    if code == DRIVER_OK:
        code = finish_work(context, stream)
    end_inspection(slow)
    return code == DRIVER_OK


cdef Py_ssize_t first_difference(SlowPath* slow, uintptr_t address, size_t size, uint8_t value) noexcept nogil:
    """The offset of the first byte that is not `value`; INTACT if there is none, or the bytes cannot be read."""
    cdef Context* context = &slow.pool.context
    cdef void* stream = slow.pool.debug.stream
    cdef size_t offset = 0, count, position
    cdef Py_ssize_t found = INTACT
    begin_inspection(slow)
    cdef uint8_t* copy = <uint8_t*>malloc(min(size, READ_BYTES))
    while copy != NULL and slow.can_call and found == INTACT and offset < size:
        count = min(size - offset, READ_BYTES)
        if context.driver.copy_async(context, <uintptr_t>copy, address + offset, count, stream) != DRIVER_OK:
            break
        if finish_work(context, stream) != DRIVER_OK:
            break
        for position in range(count):
            if copy[position] != value:
                found = offset + position
                break
        offset += count
    free(copy)
    end_inspection(slow)
    return found


cdef const char* site_of(Block* block) noexcept nogil:
    return block.site if block.site != NULL else UNKNOWN_SITE


cdef int debug_report(PoolState* pool, Block* block, const char* what, size_t offset) noexcept nogil:
    """Prints as well, because frees by the collector and by frameworks cannot raise."""
    snprintf(pool.debug.fault, FAULT_BYTES, "%s at byte %zu of the %zu-byte block allocated at %s",
             what, offset, block.requested, site_of(block))
    fprintf(stderr, "gpualloc: %s\n", pool.debug.fault)
    last_failure().pool = pool
    return CORRUPTED


cdef void debug_guard(SlowPath* slow, Block* block) noexcept nogil:
    """On one that has just been handed out."""
    cdef size_t size = block.size - block.requested
    if slow.can_wait and not block_is_away(block):
        block.is_guarded = debug_fill(slow, block.address + block.requested, size, GUARD, block.lane.stream)


cdef bint prepare_inspection(SlowPath* slow, Block* block) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef uint64_t now = lane_stamp(pool, &pool.anywhere)
    if not slow.can_call or range_graph_lane(block) != NULL or not is_quiet(slow, &pool.order.home):
        return False
    if order_await(slow, now) != OK or not range_has_finished(block):
        return False
    if pool.debug.stream != NULL:
        return True
    return pool.context.driver.stream_create(&pool.context, False, &pool.debug.stream) == DRIVER_OK


cdef int debug_quarantine(SlowPath* slow, Block* block) noexcept nogil:
    """Takes over a block with sealed fences."""
    cdef PoolState* pool = slow.pool
    cdef int status = OK
    block.is_guarded = False
    block.state = QUARANTINED
    if not prepare_inspection(slow, block) or block_is_away(block) or pool.away.is_in_transit:
        heap_insert(pool, block)
        return OK
    range_clear_fences(pool, block)
    cdef Py_ssize_t offset = first_difference(
        slow, block.address + block.requested, block.size - block.requested, GUARD
    )
    if offset != INTACT:
        status = debug_report(pool, block, "overrun", block.requested + offset)
    if not debug_fill(slow, block.address, block.size, POISON, pool.debug.stream):
        heap_insert(pool, block)
        return status

    block.next = NULL
    if pool.debug.oldest_quarantined == NULL:
        pool.debug.oldest_quarantined = block
    else:
        pool.debug.newest_quarantined.next = block
    pool.debug.newest_quarantined = block
    pool.debug.quarantined_bytes += block.size
    return debug_drain(slow, max(QUARANTINE_BYTES, block.size)) or status


cdef int debug_drain(SlowPath* slow, size_t keep) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Block* block
    cdef Py_ssize_t offset
    cdef int status = OK
    while pool.debug.quarantined_bytes > keep:
        block = pool.debug.oldest_quarantined
        pool.debug.oldest_quarantined = block.next
        pool.debug.quarantined_bytes -= block.size
        offset = first_difference(slow, block.address, block.size, POISON)
        if offset != INTACT:
            status = debug_report(pool, block, "write after free", offset)
        heap_insert(pool, block)
    return status


cdef bint describe_refused(PoolState* pool, BlockHandle* handle) noexcept nogil:
    """False if the token is not of this pool. A node describes a block until it is handed out again."""
    cdef Block* block = block_of(handle)
    if not store_contains(&pool.blocks, block):
        return False
    cdef const char* site = site_of(block) if has_flag(pool, DEBUGGING) else UNKNOWN_SITE
    if not is_latest(handle):
        fprintf(stderr, "gpualloc: a block has already been freed, too long ago to know its line\n")
    elif block.state == LIVE:
        fprintf(stderr, "gpualloc: the %zu-byte block allocated at %s belongs to another pool or stack\n",
                block.requested, site)
    else:
        fprintf(stderr, "gpualloc: the %zu-byte block allocated at %s has already been freed\n", block.requested, site)
    return True


cdef void debug_refuse(SlowPath* slow, BlockHandle* handle) noexcept nogil:
    """Says why a token was not accepted."""
    cdef bint is_described = False
    cdef int* ticket
    slow_path_unlock(slow)
    cdef PoolState* pool = registry_next(NULL)
    while pool != NULL:
        ticket = lock_acquire(&pool.lock)
        is_described = is_described or describe_refused(pool, handle)
        lock_release(ticket)
        pool = registry_next(pool)
    if not is_described:
        fprintf(stderr, "gpualloc: something was freed that no pool has allocated\n")
    slow_path_relock(slow)
