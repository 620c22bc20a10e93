cdef bint could_ever_fit(PoolState* pool, size_t size) noexcept nogil:
    return is_sane_size(size) and size <= most_possible(pool) + pool.away.spill


cdef Block* take_otherwise(PoolState* pool, Space* space, Lane* lane, size_t size) noexcept nogil:
    """The rarer ways to a block that need no driver call."""
    cdef Lane* own = lane if lane_reuses_in_order(lane) else NULL
    cdef Cache* cache = cache_of(lane, space)
    cdef Block* block
    if space.is_exact:
        block = exact_find(space, size, Requester(own, FOR_NOTHING), pool.cutoffs.quick_look)
        if block != NULL:
            index_remove(block)
        return block
    if size >= space.bin_limit:
        return take_set_aside(pool, heap_for(space, size), own, size) if pool.flags & STREAMS_COMPETE else NULL
    if cache.bins.summary == 0:
        return NULL
    heap_empty_bins(pool, lane)
    return take_from_heap(pool, space, cache, size)


cdef Block* tightest_in(PoolState* pool, Cache* cache, size_t size) noexcept nogil:
    """Of any heap, since the limits between them move. A small block still keeps to the small one."""
    cdef Block* block = NULL
    cdef int number
    for number in range(size >= SMALL_LIMIT, HEAP_COUNT if size >= SMALL_LIMIT else 1):
        block = tighter(block, index_find(&cache.indexes[number], size, pool.cutoffs.sweep))
    return block if block == NULL or not pool.space.is_exact or block.size == size else NULL


cdef bint space_has_pending(Space* space) noexcept nogil:
    cdef int number
    for number in range(HEAP_COUNT):
        if space.heaps[number].pending.bytes > 0:
            return True
    return False


cdef Block* take_borrowed(SlowPath* slow, Space* lender, Lane* lane, size_t size) noexcept nogil:
    """From what a graph's lane has already. That comes first: a tighter range of the lender would not go back."""
    cdef PoolState* pool = slow.pool
    cdef Cache* cache = cache_of(lane, lender) if lender.reuses_in_order else NULL
    if cache == NULL:
        return NULL
    cdef Block* block = tightest_in(pool, cache, size)
    if block == NULL and space_has_pending(lane.space):
        lanes_gather(slow, lane)
        block = tightest_in(pool, cache, size)
    if block == NULL or not store_reserve(&pool.blocks, 1):
        return NULL
    heap_take(pool, block, size)
    return block


cdef bint try_allocate_widely(PoolState* pool, size_t nbytes, void* stream, BlockHandle* out) noexcept nogil:
    cdef int* ticket = enter_to_allocate(pool, nbytes, stream, out, HAS_ROUTES)
    if ticket == NULL:
        return False
    cdef Lane* lane = lane_find(pool, stream)
    cdef Space* space = space_routed_to(pool)
    cdef Cache* cache = cache_of(lane, space) if lane != NULL else NULL
    cdef Block* block = take_cached(pool, space, lane, cache, rounded(pool, nbytes)) if cache != NULL else NULL
    if block != NULL:
        block_hand_out(block, lane, nbytes, out)
        count_allocation(pool, block, NULL)
        count_in_space(space, block, 1)
    lock_release(ticket)
    return block != NULL


cdef inline void put_cached_widely(PoolState* pool, Lane* lane, Block* block) noexcept nogil:
    """Like `put_cached`, for a block of any space, wherever its pages are."""
    cdef Space* space = block.heap.space
    cdef Cache* cache = cache_of(lane, space) if not block_is_away(block) else NULL
    if cache == lane.cache:
        put_cached(pool, lane, block)
    elif cache == NULL or space.is_exact:
        heap_insert(pool, block)
    elif block.size >= space.bin_limit or not bins_push(&cache.bins, block, pool.cutoffs.bin_depth):
        block.state = FREE
        heap_merge_into(pool, &cache.indexes[block.heap.number], block)


cdef bint try_free_widely(PoolState* pool, BlockHandle* handle) noexcept nogil:
    cdef int* ticket = enter_to_free(pool, handle, WIDE_HITS)
    if ticket == NULL:
        return False
    cdef Block* block = block_of(handle)
    cdef bint is_hit = free_is_hit(pool, handle) and not sharing_is_due(pool) and offer_of(pool, block) == NULL
    if is_hit:
        sharing_note_free(pool, block)
        count_in_space(block.heap.space, block, -1)
        stamp_freed(pool, block.lane, block)
        put_cached_widely(pool, block.lane, block)
        homecoming_note_free(pool)
        handle_clear(handle)
    lock_release(ticket)
    return is_hit


cdef int pool_obtain(SlowPath* slow, Space* space, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef PoolState* pool = slow.pool
    if not could_ever_fit(pool, size):
        return OUT_OF_MEMORY
    cdef Cache* cache = lane_equip_for(lane, space)
    if cache == NULL:
        return OUT_OF_HOST_MEMORY
    lane.keepers += 1
    # Without the trim, the cache would go on serving requests from memory that a lowered limit no longer allows.
    cdef int status = trim_to_budget(slow) if has_flag(pool, OVER_LIMIT) else OK
    if status == OK:
        found[0] = take_borrowed(slow, space, lane, rounded(pool, size)) if lane.is_graph else NULL
        if found[0] == NULL:
            found[0] = take_cached(pool, space, lane, cache, rounded(pool, size))
        status = OK if found[0] != NULL else miss_refill(slow, space, lane, rounded(pool, size), found)
    lane.keepers -= 1
    return status


cdef void pool_leave(SlowPath* slow) noexcept nogil:
    """Ends a slow path that may have woken a lane or recorded a row."""
    lanes_tidy(slow)
    # This caller may have needed no driver call of its own, and so must not queue behind another thread's.
    if slow.can_call and slow.pool.chores.flights == 0:
        chores_do(slow)
    if supply_has_stale_spike(&slow.pool.host) and slow.can_call:
        supply_end_spike(slow)
    if has_flag(slow.pool, RECORDER_BEHIND):
        recording_pause(slow)
    slow_path_end(slow)


cdef int spill_or_fail(SlowPath* slow, Space* space, Lane* lane, size_t nbytes, size_t size,
                       Block** found) noexcept nogil:
    """Spilling comes after the collector and the callback, which need the GIL. So the first attempt fails, and whoever
    runs those allows the next to spill. During a capture they cannot run."""
    cdef PoolState* pool = slow.pool
    cdef Failure* failure = last_failure()
    cdef bint could_fit = could_ever_fit(pool, nbytes)
    cdef bint can_reclaim = could_fit and is_quiet(slow, &pool.order.home)
    cdef bint is_allowed = failure.spill == SPILL_ALLOWED and failure.pool == pool and failure.nbytes == nbytes
    cdef bint spills = pool.away.spill > 0 and could_fit and (is_allowed or not can_reclaim)
    cdef int status = OUT_OF_MEMORY
    failure.spill = SPILL_OFF
    if spills:
        lane.keepers += 1
        status = spill_obtain(slow, heap_for(space, size), lane, rounded(pool, size), found)
        lane.keepers -= 1
    if status == OUT_OF_MEMORY:
        note_shortage(slow, nbytes, can_reclaim)
        if pool.away.spill > 0:
            failure.spill = SPILL_FAILED if spills else SPILL_POSSIBLE
    return status


cdef int resolve_request(SlowPath* slow, void* stream, uint64_t space_key, Lane** lane) noexcept nogil:
    cdef int status = lane_resolve(slow, stream, space_key, lane)
    if status != OK or space_key == 0 or lane[0].is_graph:
        return status
    cdef Space* space = <Space*>table_find(&slow.pool.graphs.spaces_by_key, space_key)
    if space != NULL and space.ownership.owners > 0:
        lane[0] = lane_in_space(space, lane[0])
        slow.can_wait = False       # a graph may get the range next, and no wait on this stream holds up its replays
    return OK if lane[0] != NULL else OUT_OF_HOST_MEMORY


cdef Block* cut_to_alignment(PoolState* pool, Block* block, Lane* lane) noexcept nogil:
    """Under MISALIGNED a block is one step too long. Its front goes back, behind the lane, which has waited for it."""
    cdef size_t skipped = -block.address & pool.space.rounding
    if skipped == 0 or not store_reserve(&pool.blocks, 1):
        return block
    cdef Block* rest = block_split(pool, block, skipped)
    block.lane, block.freed_at = lane, lane_stamp(pool, lane)
    heap_insert(pool, block)
    return rest


cdef int pool_allocate_in_space(PoolState* pool, size_t nbytes, void* stream, uint64_t space_key,
                                BlockHandle* out) noexcept nogil:
    handle_clear(out)
    if is_forked(pool):
        return FORKED
    if nbytes == 0:
        return OK
    cdef bint is_guarded = has_flag(pool, DEBUGGING) and is_sane_size(nbytes)
    cdef const char* site = pool.find_site() if has_flag(pool, DEBUGGING | WANT_SITES) else NULL
    cdef size_t size = nbytes + GUARD_BYTES if is_guarded else nbytes, news = 0, allowed = 0
    cdef Space* space = NULL
    cdef Lane* lane = NULL
    cdef Block* block = NULL
    cdef SlowPath slow
    cdef int status = slow_path_begin(&slow, pool)
    await_unparking(&slow)
    slow.may_spill = True
    status = status or resolve_request(&slow, stream, space_key, &lane)
    cdef bint is_padded = has_flag(pool, MISALIGNED) and is_sane_size(nbytes)
    size += pool.space.rounding + 1 if is_padded else 0
    if status == OK:
        space = space_routed_in_capture(pool, &lane.space.loan) if slow.is_captured else space_routed_to(pool)
        status = pool_obtain(&slow, space, lane, size, &block)
    if status == OUT_OF_MEMORY:
        status = spill_or_fail(&slow, space, lane, nbytes, size, &block)
        if status == OK and not pool.away.has_spilled:
            news, allowed = pool.host.spilled_bytes, pool.away.spill
            pool.away.has_spilled = news > 0
    if status == OK:
        block = cut_to_alignment(pool, block, lane) if is_padded else block
        block_hand_out(block, lane, nbytes, out)
        count_allocation(pool, block, site)
        count_in_space(space, block, 1)
        if is_guarded:
            debug_guard(&slow, block)
    elif status == OUT_OF_MEMORY:
        record_row(pool, ACTION_FAILURE, 0, nbytes, lane.stream, site)
    cdef SpillWarning warn = pool.away.warn_of_spill
    cdef bint warns_of_sleep = status == OK and is_first_request_in_sleep(space)
    pool_leave(&slow)
    if warns_of_sleep:
        pool.router.warn_of_sleep(space.tag.name)
    if news > 0:
        warn(news, allowed)
    return status


cdef int free_block(SlowPath* slow, Block* block) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Lane* lane = block.lane
    cdef size_t size = block.size
    if offers_keep_block(pool, block):
        return OK
    count_free(pool, block, lane.stream)
    count_in_space(block.heap.space, block, -1)
    homecoming_note_free(pool)
    slow.may_fence = pool.context.is_watched or not lane.is_graph    # or its capture may be under way, unseen
    sharing_note_free(pool, block)
    if is_worn_out(pool, block):
        block = block_renew(pool, block)
    uses_seal(slow, block)
    if block.is_guarded:
        return debug_quarantine(slow, block)
    cdef bint is_lanes_alone = block.uses == NULL and not lane.is_graph and lane != &pool.anywhere
    if is_lanes_alone and (pool.space.reuses_in_order or not range_is_let_go(block)) and lane_equip(lane):
        put_cached_widely(pool, lane, block)
    else:
        heap_insert(pool, block)
    cdef size_t idle = surplus(pool.counters.reserved_bytes, pool.counters.live_bytes)
    if sharing_is_due(pool):
        sharing_continue(slow, lane)
    if idle > pool.idling.limit and slow.can_call and is_quiet(slow, &pool.order.home):
        trim_to(slow, pool.counters.live_bytes + pool.idling.limit // 2)     # to half, so that it is seldom needed
    elif has_flag(pool, OVER_LIMIT) and slow.can_call:
        trim_finished(slow, pool.budget.limit)
    elif has_flag(pool, CROWDS_CARD) and slow.can_call:
        idle_uncrowd(slow, size)
    return OK


cdef bint is_known(PoolState* pool, BlockHandle* handle) noexcept nogil:
    """Any mode refuses a stale token or another pool's. Debug mode takes the time to refuse garbage too."""
    return not has_flag(pool, DEBUGGING) or store_contains(&pool.blocks, block_of(handle))


cdef int pool_free_slowly(PoolState* pool, BlockHandle* handle) noexcept nogil:
    cdef SlowPath slow
    cdef int status = INVALID_ARGUMENT
    if handle.token == 0 or is_exiting() or slow_path_begin(&slow, pool) == FORKED:
        handle_clear(handle)
        return OK
    cdef Block* block = block_of(handle)
    if is_known(pool, handle) and is_held_by(handle, pool):
        handle_clear(handle)
        status = free_block(&slow, block)
    elif has_flag(pool, DEBUGGING):
        debug_refuse(&slow, handle)
    pool_leave(&slow)
    return status


cdef int pool_record_stream(PoolState* pool, BlockHandle* handle, void* stream) noexcept nogil:
    cdef SlowPath slow
    cdef Lane* lane = NULL
    if handle.token == 0 or is_forked(pool) or is_exiting():
        return OK
    cdef Block* block = block_of(handle)
    cdef int status = slow_path_begin(&slow, pool)
    if not (is_known(pool, handle) and is_held_by(handle, block.owner) and block.lane.pool == pool):
        status = INVALID_ARGUMENT
    elif <uintptr_t>stream != ANY_STREAM:
        stream = stream_for(block.lane.library, stream)
    status = status or lane_resolve(&slow, stream, key_for_uses(block), &lane) or uses_add(&slow, block, lane)
    pool_leave(&slow)
    if status == DRIVER_ERROR and last_failure().code == DRIVER_CAPTURE_INVALIDATED:
        return OK                   # nothing that a broken capture has queued will run
    return status


cdef int pool_attach_stream(PoolState* pool, void* stream, bint is_always_idle=False) noexcept nogil:
    cdef SlowPath slow
    cdef Lane* lane = NULL
    if is_forked(pool):
        return FORKED
    if is_legacy(plain_handle(stream)):
        return OK
    if <size_t>plain_handle(stream) <= ANY_STREAM or may_be_capturing(pool, stream):
        return INVALID_STREAM
    cdef int status = slow_path_begin(&slow, pool) or lane_resolve(&slow, stream, 0, &lane)
    if status == OK and lane.is_graph:
        status = INVALID_STREAM
    if status == OK:
        stream_attach(&slow, lane, 1)
        lane.is_always_idle |= is_always_idle
    pool_leave(&slow)
    return status


cdef int pool_detach_stream(PoolState* pool, void* stream) noexcept nogil:
    cdef SlowPath slow
    if is_legacy(stream) or is_exiting() or slow_path_begin(&slow, pool) == FORKED:
        return OK
    cdef Lane* lane = lane_attached_to(pool, stream)
    if lane != NULL:
        stream_attach(&slow, lane, -1)
    pool_leave(&slow)
    return OK if lane != NULL else INVALID_ARGUMENT
