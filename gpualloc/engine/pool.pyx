from gpualloc._driver cimport DRIVER_CAPTURE_INVALIDATED, PER_THREAD_STREAM
from gpualloc.engine.heap.index cimport index_remove
from gpualloc.engine.heap.ranges cimport heap_empty_bins, heap_insert
from gpualloc.engine.heap.runs cimport Requester, exact_find
from gpualloc.engine.heap.store cimport store_contains
from gpualloc.engine.heap.tokens cimport block_renew
from gpualloc.engine.observe.counters cimport record_row
from gpualloc.engine.observe.debug cimport GUARD_BYTES, debug_guard, debug_quarantine, debug_refuse
from gpualloc.engine.observe.recorder cimport ACTION_FAILURE
from gpualloc.engine.observe.recording cimport recording_pause
from gpualloc.engine.order.awake cimport lane_attach, lane_equip
from gpualloc.engine.order.fences cimport fence_has_finished
from gpualloc.engine.order.lanes cimport is_legacy, lane_attached_to, lane_resolve, lane_seal
from gpualloc.engine.order.progress cimport lanes_are_capturing, lanes_tidy
from gpualloc.engine.order.uses cimport uses_add, uses_end, uses_seal
from gpualloc.engine.policy.miss cimport miss_refill
from gpualloc.engine.policy.trim cimport trim_finished, trim_to, trim_to_budget
from gpualloc.engine.runtime.failure cimport Failure, last_failure
from gpualloc.engine.runtime.platform cimport DRIVER_ERROR, FORKED, INVALID_ARGUMENT, INVALID_STREAM, OUT_OF_HOST_MEMORY
from gpualloc.engine.runtime.platform cimport OUT_OF_MEMORY, is_exiting
from gpualloc.engine.runtime.slow_path cimport has_flag, is_forked, slow_path_begin, slow_path_end
from gpualloc.engine.state cimport DEBUGGING, OVER_LIMIT, RECORDER_BEHIND, WANT_SITES


cdef bint could_ever_fit(PoolState* pool, size_t size) noexcept nogil:
    return is_sane_size(size) and size <= min(pool.limit, pool.capacity)


cdef Block* take_otherwise(PoolState* pool, Lane* lane, size_t size) noexcept nogil:
    """The rarer ways to a block that need no driver call."""
    cdef Lane* own = lane if pool.space.reuses_in_order else NULL
    cdef Block* block
    if pool.space.backing == EXACT:
        block = exact_find(&pool.space, size, Requester(own, False), pool.cutoffs.quick_look)
        if block != NULL:
            index_remove(block)
        return block
    if size >= pool.space.bin_limit or lane.cache.bins.summary == 0:
        return NULL
    heap_empty_bins(pool, lane)
    return take_from_heap(pool, lane, size)


cdef int pool_obtain(SlowPath* slow, Lane* lane, size_t size, Block** found) noexcept nogil:
    cdef PoolState* pool = slow.pool
    if not could_ever_fit(pool, size):
        return OUT_OF_MEMORY
    if not lane_equip(lane):
        return OUT_OF_HOST_MEMORY
    lane.pins += 1
    # Without the trim, the cache would go on serving requests from memory that a lowered limit no longer allows.
    cdef int status = trim_to_budget(slow) if has_flag(pool, OVER_LIMIT) else OK
    if status == OK:
        size = (size + pool.space.rounding) & ~pool.space.rounding
        found[0] = take_cached(pool, lane, size)
        status = OK if found[0] != NULL else miss_refill(slow, lane, size, found)
    lane.pins -= 1
    return status


cdef void pool_leave(SlowPath* slow) noexcept nogil:
    lanes_tidy(slow)
    if has_flag(slow.pool, RECORDER_BEHIND):
        recording_pause(slow)
    slow_path_end(slow)


cdef void note_shortage(SlowPath* slow, Lane* lane, size_t nbytes, const char* site) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Failure* failure = last_failure()
    failure.pool = pool
    failure.nbytes = nbytes
    failure.lacks_addresses = slow.lacks_addresses
    failure.is_declined = False
    failure.can_reclaim = could_ever_fit(pool, nbytes) and not lane.is_graph and not lanes_are_capturing(slow)
    record_row(pool, ACTION_FAILURE, 0, nbytes, lane.stream, site)


cdef int pool_allocate_in_space(PoolState* pool, size_t nbytes, void* stream, uint64_t space_key,
                                BlockHandle* out) noexcept nogil:
    handle_clear(out)
    if is_forked(pool):
        return FORKED
    if nbytes == 0:
        return OK
    cdef bint is_guarded = has_flag(pool, DEBUGGING) and is_sane_size(nbytes)
    cdef const char* site = pool.find_site() if has_flag(pool, DEBUGGING | WANT_SITES) else NULL
    cdef Lane* lane = NULL
    cdef Block* block = NULL
    cdef SlowPath slow
    cdef int status = slow_path_begin(&slow, pool) or lane_resolve(&slow, stream, space_key, &lane)
    if status == OK:
        status = pool_obtain(&slow, lane, nbytes + GUARD_BYTES if is_guarded else nbytes, &block)
    if status == OK:
        block_hand_out(block, lane, nbytes, out)
        count_allocation(pool, block, site)
        if is_guarded:
            debug_guard(&slow, block)
    elif status == OUT_OF_MEMORY:
        note_shortage(&slow, lane, nbytes, site)
    pool_leave(&slow)
    return status


cdef int free_block(SlowPath* slow, Block* block) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Lane* lane = block.fence.lane
    count_free(pool, block, lane.stream)
    if is_worn_out(pool, block):
        block = block_renew(pool, block)
    uses_seal(slow, block)
    if block.is_guarded:
        return debug_quarantine(slow, block)
    cdef bint is_lanes_alone = block.fence.next == NULL and block.fence.lane == lane and not lane.is_graph
    if is_lanes_alone and (pool.space.reuses_in_order or not fence_has_finished(&block.fence)) and lane_equip(lane):
        put_cached(pool, lane, block)
    else:
        heap_insert(pool, block)
    cdef size_t idle = pool.counters.reserved_bytes - pool.counters.live_bytes
    if idle > pool.idle_limit and slow.can_call and not may_be_capturing(pool, lane.stream):
        trim_to(slow, pool.counters.live_bytes + pool.idle_limit // 2)     # to half, so that it is seldom needed
    elif has_flag(pool, OVER_LIMIT) and slow.can_call:
        trim_finished(slow, pool.limit)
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
    if not (is_known(pool, handle) and is_held_by(handle, block.owner) and block.fence.lane.pool == pool):
        status = INVALID_ARGUMENT
    status = status or lane_resolve(&slow, stream, 0, &lane) or uses_add(&slow, block, lane)
    pool_leave(&slow)
    if status == DRIVER_ERROR and last_failure().code == DRIVER_CAPTURE_INVALIDATED:
        return OK                   # nothing that a broken capture has queued will run
    return status


cdef bint pool_end_use(PoolState* pool, BlockHandle* handle, void* stream) noexcept nogil:
    cdef SlowPath slow
    if handle.token == 0 or is_exiting() or slow_path_begin(&slow, pool) == FORKED:
        return False
    cdef Lane* lane = lane_attached_to(pool, stream)
    cdef bint ends = lane != NULL and lane.blocks == 0      # a block of its own could still give the stream back
    if ends:
        uses_end(&slow, block_of(handle), lane)
    pool_leave(&slow)
    return ends


cdef int pool_attach_stream(PoolState* pool, void* stream) noexcept nogil:
    cdef SlowPath slow
    cdef Lane* lane = NULL
    if is_forked(pool):
        return FORKED
    if is_legacy(stream):
        return OK
    if <size_t>stream == PER_THREAD_STREAM or may_be_capturing(pool, stream):
        return INVALID_STREAM
    cdef int status = slow_path_begin(&slow, pool) or lane_resolve(&slow, stream, 0, &lane)
    if status == OK and lane.is_graph:
        status = INVALID_STREAM
    if status == OK:
        lane_attach(lane, 1)
    pool_leave(&slow)
    return status


cdef int pool_detach_stream(PoolState* pool, void* stream) noexcept nogil:
    cdef SlowPath slow
    cdef uint64_t sequence
    if is_legacy(stream) or is_exiting() or slow_path_begin(&slow, pool) == FORKED:
        return OK
    cdef Lane* lane = lane_attached_to(pool, stream)
    if lane != NULL:
        lane_attach(lane, -1)
        if not lane.attached and lane.stamped > lane.recorded:      # the last chance to give its frees an event
            lane_seal(&slow, lane, &sequence)
    pool_leave(&slow)
    return OK if lane != NULL else INVALID_ARGUMENT
