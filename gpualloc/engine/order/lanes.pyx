from libc.stdint cimport UINT64_MAX
from libc.stdlib cimport calloc, free

from gpualloc._driver cimport CAPTURING, DRIVER_CAPTURE_INVALIDATED, DRIVER_INVALID_CONTEXT, DRIVER_INVALID_HANDLE
from gpualloc.engine.heap.ranges cimport heap_empty_bins, heap_settle, heap_settle_bins
from gpualloc.engine.order.fences cimport host_await, lane_finish, lane_has_caught_up, lane_is_parked, lane_mark
from gpualloc.engine.order.fences cimport lane_poll, lane_publish, lane_stamp, stream_is_outside_capture
from gpualloc.engine.order.graphs cimport any_graph_exists, arena_of_capture, arenas_reap
from gpualloc.engine.runtime.failure cimport driver_status
from gpualloc.engine.runtime.platform cimport INVALID_STREAM, OK, OUT_OF_HOST_MEMORY
from gpualloc.engine.runtime.slow_path cimport slow_path_relock, slow_path_unlock
from gpualloc.engine.state cimport HEAP_COUNT, MARK_COUNT, Arena, Heap




cdef enum:
    LANES_BETWEEN_SWEEPS = 8

cdef uint64_t UNKNOWN_STREAM_ID = UINT64_MAX


cdef Lane* lane_open(PoolState* pool, void* stream) noexcept nogil:
    cdef Lane* lane = pool.spare_lanes
    if lane != NULL:
        pool.spare_lanes = lane.next
    else:
        lane = <Lane*>calloc(1, sizeof(Lane))
        if lane == NULL:
            return NULL
        lane.clock = 1
        lane.pool = pool
    lane.stream = stream
    lane.next = pool.lanes
    pool.lanes = lane
    pool.lane_count += 1
    return lane


cdef Lane* lane_lookup(PoolState* pool, void* stream) noexcept nogil:
    cdef Context* context = &pool.context
    cdef Lane* lane = bucket_of(pool, stream)[0]
    cdef uint64_t stream_id = 0
    cdef bint has_id = False
    while lane != NULL:
        if lane.stream == stream:
            if lane.attached:       # kept alive, so its handle cannot have passed to another stream
                return lane
            if not has_id and context.driver.stream_id(context, stream, &stream_id) != DRIVER_OK:
                return NULL
            has_id = True
            if lane.stream_id == stream_id:
                return lane
        lane = lane.next_in_bucket
    return NULL


cdef Lane* lane_open_with_id(PoolState* pool, void* stream, uint64_t stream_id) noexcept nogil:
    cdef Lane* lane = lane_open(pool, stream)
    if lane != NULL:
        lane.stream_id = stream_id
        lane.next_in_bucket = bucket_of(pool, stream)[0]
        bucket_of(pool, stream)[0] = lane
    return lane


cdef Lane* lane_with_id(PoolState* pool, void* stream, uint64_t stream_id) noexcept nogil:
    cdef Lane* lane = bucket_of(pool, stream)[0]
    while lane != NULL and not (lane.stream == stream and lane.stream_id == stream_id):
        lane = lane.next_in_bucket
    return lane


cdef Lane* lane_attached_to(PoolState* pool, void* stream) noexcept nogil:
    cdef Lane* lane = bucket_of(pool, stream)[0]
    while lane != NULL and not (lane.stream == stream and lane.attached):
        lane = lane.next_in_bucket
    return lane


cdef Lane* lane_before_capture(PoolState* pool, void* stream) noexcept nogil:
    """For the work that a capturing stream had queued earlier. It may not be asked for its id now."""
    cdef Lane* lane = lane_attached_to(pool, stream)
    if lane == NULL:
        lane = lane_with_id(pool, stream, UNKNOWN_STREAM_ID)
    return lane if lane != NULL else lane_open_with_id(pool, stream, UNKNOWN_STREAM_ID)


cdef int stream_status(int code, const char* call) noexcept nogil:
    if code == DRIVER_INVALID_HANDLE or code == DRIVER_INVALID_CONTEXT:
        return INVALID_STREAM
    return driver_status(code, call)


cdef int lane_resolve(SlowPath* slow, void* stream, uint64_t arena_key, Lane** found) noexcept nogil:
    """The lane that work queued on `stream` now belongs to, opened if need be."""
    cdef Context* context = &slow.pool.context
    cdef CaptureStatus capture = NOT_CAPTURING
    cdef int code = context.driver.stream_capture_status(context, stream, &capture)
    slow.can_wait = code == DRIVER_OK and capture == NOT_CAPTURING
    if is_legacy(stream):
        found[0] = slow.pool.legacy
        return OK
    if code != DRIVER_OK:
        return stream_status(code, "cuStreamIsCapturing")
    if capture == NOT_CAPTURING:
        return resolve_stream(slow, stream, found)
    if capture == CAPTURING:
        return resolve_capture(slow, stream, arena_key, found)
    return driver_status(DRIVER_CAPTURE_INVALIDATED, "cuStreamIsCapturing")


cdef int resolve_stream(SlowPath* slow, void* stream, Lane** found) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Context* context = &pool.context
    cdef uint64_t stream_id
    cdef int status = stream_status(context.driver.stream_id(context, stream, &stream_id), "cuStreamGetId")
    if status != OK:
        return status
    cdef Lane* lane = lane_with_id(pool, stream, stream_id)
    if lane == NULL:
        status = stream_status(context.driver.stream_check_context(context, stream), "cuStreamGetCtx")
        if status != OK:
            return status
        retire_idle_lanes(slow)
        lane = lane_open_with_id(pool, stream, stream_id)
        if lane == NULL:
            return OUT_OF_HOST_MEMORY
    elif lane_is_parked(lane):
        lane_mark(slow, lane)
    found[0] = lane
    return OK


cdef int resolve_capture(SlowPath* slow, void* stream, uint64_t arena_key, Lane** found) noexcept nogil:
    cdef Arena* arena
    cdef int status = arena_of_capture(slow, stream, arena_key, &arena)
    if status != OK:
        return status
    cdef Lane* lane = slow.pool.lanes
    while lane != NULL and not (lane.arena == arena and lane.stream == stream):
        lane = lane.next
    if lane == NULL:
        retire_idle_lanes(slow)
        lane = lane_open(slow.pool, stream)
        if lane == NULL:
            return OUT_OF_HOST_MEMORY
        lane.is_graph = True
        lane.arena = arena
    found[0] = lane
    return OK


cdef void lane_attach(Lane* lane, int change) noexcept nogil:
    lane.attached += change
    # Memory that the host touches is reused only once finished, which an event recorded at the free shows soonest.
    lane.is_lazy = lane.attached > 0 and lane.pool.reuses_in_order


cdef Lane* lane_seal(SlowPath* slow, Lane* lane, uint64_t* sequence) noexcept nogil:
    """Makes a fence after all the work now queued on a lane whose stream is alive. Returns the fence's lane."""
    cdef Context* context = &slow.pool.context
    cdef CaptureStatus capture
    cdef uint64_t stream_id
    cdef Arena* arena
    if lane.is_lazy or lane.is_graph or not slow.can_call:
        sequence[0] = lane_stamp(lane)
        return lane

    cdef int code = context.driver.stream_capture_status(context, lane.stream, &capture)
    cdef bint can_mark = code == DRIVER_OK and capture == NOT_CAPTURING
    if can_mark and not lane.attached:
        can_mark = context.driver.stream_id(context, lane.stream, &stream_id) == DRIVER_OK
        if can_mark and stream_id != lane.stream_id:    # another thread's own stream, which the legacy one follows
            return lane_seal(slow, slow.pool.legacy, sequence)
    sequence[0] = lane_stamp(lane)
    if can_mark:
        lane_mark(slow, lane)      # if it fails, the lane is parked
    elif code == DRIVER_OK and capture == CAPTURING and not lane.attached:
        arena_of_capture(slow, lane.stream, 0, &arena)     # parked too; the arena keeps `unpark` off this capture
    return lane


cdef void lanes_poll(SlowPath* slow, Lane* spared) noexcept nogil:
    """Learns what has finished. `spared` needs no event for its own sake, so it gets none."""
    cdef Lane* lane = slow.pool.lanes
    arenas_reap(slow.pool)
    while lane != NULL:
        if lane != spared:
            lane_publish(slow, lane)
        lane_poll(slow, lane)
        lane = lane.next


cdef void lanes_gather(SlowPath* slow, Lane* spared) noexcept nogil:
    """Empties every bin, and makes what has finished ready for any lane. `spared` keeps its ranges."""
    cdef PoolState* pool = slow.pool
    cdef Lane* lane = pool.lanes
    cdef Heap* heap
    cdef int number
    lanes_poll(slow, spared)
    while lane != NULL:
        if lane == spared:
            heap_empty_bins(pool, lane)
        else:
            heap_settle_bins(pool, lane)
        # A lane that has caught up may also hold fresh pages, which never had a fence to finish.
        if lane != spared and (lane.settled != lane.finished or lane_has_caught_up(lane)):
            lane.settled = lane.finished
            for number in range(HEAP_COUNT):
                heap_settle(pool, &lane.indexes[number])
        lane = lane.next
    for number in range(HEAP_COUNT):
        heap = &pool.heaps[number]
        if heap.multi_lane_swept != pool.progress:
            heap.multi_lane_swept = pool.progress
            heap_settle(pool, &heap.multi_lane)


cdef int lanes_await(SlowPath* slow) noexcept nogil:
    """Blocks until every free so far has finished, except those that a capture or a graph holds up."""
    cdef int status = OK
    if not slow.can_call:
        return OK
    lanes_poll(slow, NULL)
    cdef Lane* lane = slow.pool.lanes
    while lane != NULL and status == OK:
        lane.users += 1             # keeps it in the list while the lock is released
        if lane_is_parked(lane):
            unpark(slow, lane)
        if lane.mark_count > 0:
            status = host_await(slow, lane, lane.recorded)
        lane.users -= 1
        lane = lane.next
    return status


cdef bint lanes_are_capturing(SlowPath* slow) noexcept nogil:
    cdef Lane* lane = slow.pool.lanes
    while lane != NULL and (not lane.attached or stream_is_outside_capture(slow, lane.stream)):
        lane = lane.next
    return lane != NULL


cdef void unpark(SlowPath* slow, Lane* lane) noexcept nogil:
    """With no stream to record on, only the whole context can be waited for, and that would break a capture."""
    cdef Context* context = &slow.pool.context
    cdef uint64_t sequence = lane.clock
    if lanes_are_capturing(slow) or any_graph_exists():
        return
    lane.clock += 1
    slow_path_unlock(slow)
    cdef int code = context.driver.synchronize(context)
    slow_path_relock(slow)
    if code == DRIVER_OK:
        lane_finish(lane, sequence)


cdef void retire_idle_lanes(SlowPath* slow) noexcept nogil:
    cdef PoolState* pool = slow.pool
    if pool.lane_count < pool.lanes_before_sweep + LANES_BETWEEN_SWEEPS:
        return
    lanes_gather(slow, NULL)
    cdef Lane** link = &pool.lanes
    cdef Lane* lane
    while link[0] != NULL:
        lane = link[0]
        if lane.users or lane.attached or lane.arena != NULL or lane.mark_count or not lane_has_caught_up(lane):
            link = &lane.next
        else:
            link[0] = lane.next
            lane_retire(pool, lane)
    pool.lanes_before_sweep = 2 * pool.lane_count


cdef void lane_retire(PoolState* pool, Lane* lane) noexcept nogil:
    cdef Lane** link = bucket_of(pool, lane.stream)
    if not lane.is_graph:
        while link[0] != lane:
            link = &link[0].next_in_bucket
        link[0] = lane.next_in_bucket
    lane.is_graph = False
    lane.finished = lane.recorded = lane.clock
    lane.clock += 1
    lane.next = pool.spare_lanes
    pool.spare_lanes = lane
    pool.lane_count -= 1


cdef void destroy_list(SlowPath* slow, Lane* lane) noexcept nogil:
    cdef Context* context = &slow.pool.context
    cdef Lane* following
    cdef int position
    while lane != NULL:
        for position in range(MARK_COUNT):
            if lane.marks[position].event != NULL and slow.can_call:
                context.driver.event_destroy(context, lane.marks[position].event)
        following = lane.next
        free(lane)
        lane = following


cdef void lanes_destroy(SlowPath* slow) noexcept nogil:
    destroy_list(slow, slow.pool.lanes)
    destroy_list(slow, slow.pool.spare_lanes)
