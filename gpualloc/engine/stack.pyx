cdef void follow_holder(SlowPath* slow, StackState* stack) noexcept nogil:
    """Whatever has used the region's block so far is its first last user."""
    cdef Fence* use = stack.region.uses
    users_add(stack, 0, stack.size, stack.region.lane, lane_seal(slow, stack.region.lane))
    while use != NULL:
        users_add(stack, 0, stack.size, use.lane, use.sequence or lane_seal(slow, use.lane))
        use = use.next


cdef int stack_create(PoolState* pool, uintptr_t base, size_t size, BlockHandle* holder,
                      StackState** out) noexcept nogil:
    cdef SlowPath slow
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return status
    cdef Block* region = block_of(holder) if holder != NULL else NULL
    cdef StackState* stack = <StackState*>calloc(1, sizeof(StackState)) if status == OK else NULL
    if stack != NULL and users_reserve(stack, 1 + fences_count(region.uses) if region != NULL else 1):
        stack.pool = pool
        stack.base = base
        stack.size = size
        stack.owns_region = base == 0
        stack.region = region
        stack.top = &stack.floor
        stack.next = pool.stacks
        out[0] = pool.stacks = stack
        if region != NULL:
            follow_holder(&slow, stack)
    else:
        free(stack)
        status = status or OUT_OF_HOST_MEMORY
    slow_path_end(&slow)
    if status == OK:
        registry_hold(pool, 1)
    return status


cdef bint await_users(SlowPath* slow, StackState* stack) noexcept nogil:
    cdef LastUser user
    cdef size_t position
    for position in range(stack.user_count):
        user = stack.users[position]
        if lane_await(slow, user.lane, user.sequence) != OK or not work_has_finished(user.lane, user.sequence):
            return False
    return True


cdef bint reserve_entry(StackState* stack) noexcept nogil:
    if stack.top.after != NULL:
        return True
    if not store_reserve(&stack.pool.blocks, 1):
        return False
    cdef Block* entry = <Block*>store_take(&stack.pool.blocks)
    entry.owner = stack
    entry.before = stack.top
    entry.after = NULL
    stack.top.after = entry
    return True


cdef void drop_spare_entries(StackState* stack) noexcept nogil:
    cdef Block* entry
    while stack.top.after != NULL:
        entry = stack.top.after
        stack.top.after = entry.after
        store_give(&stack.pool.blocks, entry)


cdef bint stack_destroy(StackState* stack) noexcept nogil:
    cdef PoolState* pool = stack.pool
    cdef SlowPath slow
    if is_exiting() or slow_path_begin(&slow, pool) == FORKED:
        return True
    cdef StackState** link = &pool.stacks
    cdef bint is_done = True
    if stack.head != 0:             # a C caller has lost blocks, which must stay valid
        slow_path_end(&slow)
        return False
    if stack.owns_region:
        stack_give_back(stack)
    else:
        is_done = users_pass_to_region(stack) if stack.region != NULL else await_users(&slow, stack)
    while link[0] != stack:
        link = &link[0].next
    link[0] = stack.next
    drop_spare_entries(stack)
    free(stack.users)
    free(stack)
    slow_path_end(&slow)
    pool_release(pool)
    return is_done


cdef int take_region(SlowPath* slow, StackState* stack, Lane* lane) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Block* region = NULL
    if stack.retry_below != 0 and pool.counters.live_bytes + 1 >= stack.retry_below:
        return OK
    cdef int status = pool_obtain(slow, &pool.space, lane, stack.size, &region)
    if status != OK:
        stack.retry_below = pool.counters.live_bytes + 1 if status == OUT_OF_MEMORY else 0
        return OK if status == OUT_OF_MEMORY else status
    block_make_live(region, lane, stack.size)
    if stack.region != NULL:        # another thread brought one while the lock was released
        uses_seal(slow, region)
        heap_insert(pool, region)
        return OK
    count_allocation(pool, region, NULL)
    stack.region = region
    stack.base = region.address
    stack.retry_below = 0
    if lane_reuses_in_order(lane):  # else it has no unfinished user
        follow_holder(slow, stack)
    region.lane = NULL              # the last users speak for it from here on, and its first stream may go
    lane.blocks -= 1
    return OK


cdef int push_if_possible(SlowPath* slow, StackState* stack, Lane* lane, size_t nbytes,
                          BlockHandle* out) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef int status = OK
    # A graph must own what it uses, and only the pool's blocks get guard bytes.
    if lane.is_graph or nbytes > stack.size or (stack.owns_region and has_flag(pool, DEBUGGING)):
        return OK
    if not lane_equip(lane):
        return OUT_OF_HOST_MEMORY
    if stack.base == 0:
        status = take_region(slow, stack, lane)
    cdef size_t size = min(entry_size(nbytes), stack.size - stack.head)
    if stack.base != 0 and nbytes <= size and not stack_is_away(stack) and reserve_entry(stack):
        if users_admit(slow, stack, lane, stack.head + size):
            stack_push(stack, lane, nbytes, size, out)
            users_tidy(slow, stack)
    return status


cdef void count_overflow(StackState* stack, size_t added, size_t removed) noexcept nogil:
    cdef int* ticket = lock_acquire(&stack.pool.lock)
    stack.overflow_bytes += added - min(removed, stack.overflow_bytes)
    stack.high_water_overflow = max(stack.high_water_overflow, stack.overflow_bytes)
    lock_release(ticket)


cdef int stack_allocate_slowly(StackState* stack, size_t nbytes, void* stream, BlockHandle* out) noexcept nogil:
    cdef SlowPath slow
    cdef Lane* lane = NULL
    cdef const char* site
    cdef int status = OK
    handle_clear(out)
    if is_sane_size(nbytes) and not is_forked(stack.pool):
        site = stack.pool.find_site() if has_flag(stack.pool, DEBUGGING) else NULL
        status = slow_path_begin(&slow, stack.pool) or lane_resolve(&slow, stream, 0, &lane)
        status = status or push_if_possible(&slow, stack, lane, nbytes, out)
        if out.token != 0:
            block_of(out).site = site
        pool_leave(&slow)
    if status == OK and out.token == 0:
        status = pool_allocate(stack.pool, nbytes, stream, out)
        if status == OK:
            count_overflow(stack, nbytes, 0)
    return status


cdef int bury(SlowPath* slow, StackState* stack, Block* entry) noexcept nogil:
    """Frees an entry. The head falls, and last users are noted, only once those above it are freed too."""
    cdef Block* top
    cdef Fence* use
    cdef bint is_top = entry == stack.top
    if is_worn_out(slow.pool, entry):
        entry = block_renew(slow.pool, entry)
        stack.top = entry if is_top else stack.top
    uses_seal(slow, entry)
    entry.freed_at = entry.lane.ended_at or entry.freed_at
    entry.state = BURIED
    while stack.top.state == BURIED:
        top, use = stack.top, stack.top.uses
        if not users_reserve(stack, 1 + fences_count(use)):
            return OUT_OF_HOST_MEMORY
        users_add(stack, stack.head - top.size, stack.head, top.lane, top.freed_at)
        while use != NULL:
            users_add(stack, stack.head - top.size, stack.head, use.lane, use.sequence)
            use = use.next
        range_clear_fences(slow.pool, top)
        stack_pop(stack)
    users_tidy(slow, stack)
    return OK


cdef int stack_free_slowly(StackState* stack, BlockHandle* handle) noexcept nogil:
    cdef PoolState* pool = stack.pool
    cdef SlowPath slow
    cdef int status = INVALID_ARGUMENT
    if handle.token == 0 or is_exiting() or slow_path_begin(&slow, pool) == FORKED:
        handle_clear(handle)
        return OK
    cdef bint is_entry = is_known(pool, handle) and is_held_by(handle, stack)
    cdef bint is_overflow = is_known(pool, handle) and is_held_by(handle, pool)
    if is_entry:
        status = bury(&slow, stack, block_of(handle))
        handle_clear(handle)
    elif not is_overflow and has_flag(pool, DEBUGGING):
        debug_refuse(&slow, handle)
    pool_leave(&slow)
    if is_overflow:
        count_overflow(stack, 0, handle.nbytes)
        status = pool_free(pool, handle)
    return status


cdef size_t stack_trim(StackState* stack) noexcept nogil:
    if is_forked(stack.pool):
        return 0
    cdef int* ticket = lock_acquire(&stack.pool.lock)
    cdef size_t released = stack_give_back(stack)
    lock_release(ticket)
    return released


cdef void stack_reset_peaks(StackState* stack) noexcept nogil:
    if is_forked(stack.pool):
        return
    cdef int* ticket = lock_acquire(&stack.pool.lock)
    stack.high_water = stack.head
    stack.high_water_overflow = stack.overflow_bytes
    lock_release(ticket)


cdef int stack_copy(StackState* stack, StackState* copy) noexcept nogil:
    if is_forked(stack.pool):
        return FORKED
    cdef int* ticket = lock_acquire(&stack.pool.lock)
    copy[0] = stack[0]
    copy.users = <LastUser*>malloc((stack.user_count + 1) * sizeof(LastUser))
    if copy.users != NULL:
        memcpy(copy.users, stack.users, stack.user_count * sizeof(LastUser))
    lock_release(ticket)
    return OK if copy.users != NULL else OUT_OF_HOST_MEMORY
