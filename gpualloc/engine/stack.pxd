# Temporary memory bumped off one region. A stack shares its pool's lock, lanes and nodes; its entries are blocks.
# A popped entry stays linked above the top, which spares the next push several writes. So the first push to each depth
# takes the slow path.

# With `base` 0 the region comes from the pool. Otherwise it is the caller's, and `holder` its handle, if it has one.
cdef int stack_create(PoolState* pool, uintptr_t base, size_t size, BlockHandle* holder,
                      StackState** out) noexcept nogil
cdef bint stack_destroy(StackState* stack) noexcept nogil   # False if work that cannot be waited for still uses it
cdef int stack_allocate_slowly(StackState* stack, size_t nbytes, void* stream, BlockHandle* out) noexcept nogil
cdef int stack_free_slowly(StackState* stack, BlockHandle* handle) noexcept nogil
cdef size_t stack_trim(StackState* stack) noexcept nogil
cdef void stack_reset_peaks(StackState* stack) noexcept nogil
cdef int stack_copy(StackState* stack, StackState* copy) noexcept nogil     # free() the copy's `users`


cdef inline size_t entry_size(size_t nbytes) noexcept nogil:
    return (nbytes + ALIGNMENT - 1) & ~<size_t>(ALIGNMENT - 1)


cdef inline void stack_push(StackState* stack, Lane* lane, size_t nbytes, size_t size, BlockHandle* out) noexcept nogil:
    """Needs a spare entry above the top."""
    cdef Block* entry = stack.top.after
    entry.address = stack.base + stack.head
    entry.size = size
    stack.top = entry
    stack.head += size
    if unlikely(stack.head > stack.high_water):
        stack.high_water = stack.head
    block_hand_out(entry, lane, nbytes, out)


cdef inline void stack_pop(StackState* stack) noexcept nogil:
    cdef Block* entry = stack.top
    stack.top = entry.before
    stack.head -= entry.size
    entry.state = SPARE


cdef inline bint stack_try_allocate(StackState* stack, size_t nbytes, void* stream, BlockHandle* out) noexcept nogil:
    cdef PoolState* pool = stack.pool
    cdef int* ticket = enter_to_allocate(pool, nbytes, stream, out, HAS_ROUTES)
    if unlikely(ticket == NULL):
        return False
    cdef Lane* lane = lane_find(pool, stream)
    cdef size_t size = entry_size(nbytes)
    cdef bint is_hit = (
        lane == stack.sole_lane and lane != NULL and stack.head + size <= stack.size and stack.top.after != NULL
    )
    if likely(is_hit):
        stack_push(stack, lane, nbytes, size, out)
    lock_release(ticket)
    return is_hit


cdef inline bint stack_try_free(StackState* stack, BlockHandle* handle) noexcept nogil:
    cdef int* ticket = enter_to_free(stack.pool, handle, CROWDS_CARD | WIDE_HITS)
    if unlikely(ticket == NULL):
        return False
    cdef Block* entry = block_of(handle)
    cdef Lane* lane = stack.sole_lane
    cdef LastUser* user = stack.users
    cdef bint is_hit = (
        entry == stack.top and is_held_by(handle, stack) and entry.lane == lane and lane.frees_inline
        and entry.uses == NULL and entry.before.state != BURIED and not is_worn_out(stack.pool, entry)
    )
    if likely(is_hit):
        lane.blocks -= 1
        if unlikely(user.end < stack.head):
            user.end = stack.head
        stack_pop(stack)
        if unlikely(user.start > stack.head):
            user.start = stack.head
        user.sequence = lane_stamp(stack.pool, lane)
        handle_clear(handle)
    lock_release(ticket)
    return is_hit


cdef inline int stack_allocate(StackState* stack, size_t nbytes, void* stream, BlockHandle* out) noexcept nogil:
    if likely(stack_try_allocate(stack, nbytes, stream, out)):
        return OK
    return stack_allocate_slowly(stack, nbytes, stream, out)


cdef inline int stack_free(StackState* stack, BlockHandle* handle) noexcept nogil:
    return OK if likely(stack_try_free(stack, handle)) else stack_free_slowly(stack, handle)
