cdef uint64_t UNKNOWN_STREAM_ID = UINT64_MAX


cdef Lane* lane_attached_to(PoolState* pool, void* stream) noexcept nogil:
    cdef Lane* lane = first_lane_of(pool, stream)
    while lane != NULL and not lane.attached:
        lane = <Lane*>table_find_next(&lane.by_stream)
    return lane


cdef Lane* lane_with_id(PoolState* pool, void* stream, uint64_t stream_id) noexcept nogil:
    cdef Lane* lane = first_lane_of(pool, stream)
    while lane != NULL and lane.stream_id != stream_id:
        lane = <Lane*>table_find_next(&lane.by_stream)
    return lane


cdef Lane* lane_lookup(PoolState* pool, void* stream) noexcept nogil:
    cdef Context* context = &pool.context
    cdef uint64_t stream_id = 0
    cdef Lane* lane = lane_attached_to(pool, stream)    # kept alive, so its handle cannot have passed to another stream
    if lane == NULL and context.driver.stream_id(context, stream, &stream_id) == DRIVER_OK:
        lane = lane_with_id(pool, stream, stream_id)
    return lane if lane != NULL and lane.cache != NULL else NULL


cdef Lane* lane_open_with_id(PoolState* pool, void* stream, uint64_t stream_id) noexcept nogil:
    cdef Lane* lane = lane_open(&pool.space, pool, stream)
    if lane != NULL:
        lane.stream_id = stream_id
        table_add(&pool.lanes_by_stream, &lane.by_stream, <uintptr_t>stream)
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


cdef int lane_resolve(SlowPath* slow, void* stream, uint64_t space_key, Lane** found) noexcept nogil:
    """The lane that work queued on `stream` now belongs to, opened if need be."""
    cdef Context* context = &slow.pool.context
    cdef CaptureStatus capture = NOT_CAPTURING
    cdef int code = context.driver.stream_capture_status(context, stream, &capture)
    slow.can_wait = code == DRIVER_OK and capture == NOT_CAPTURING
    if is_legacy(stream):
        found[0] = &slow.pool.legacy
        return OK
    if code != DRIVER_OK:
        return stream_status(code, "cuStreamIsCapturing")
    if capture == NOT_CAPTURING:
        return resolve_stream(slow, stream, found)
    if capture == CAPTURING:
        return resolve_capture(slow, stream, space_key, found)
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
        lane = lane_open_with_id(pool, stream, stream_id)
        if lane == NULL:
            return OUT_OF_HOST_MEMORY
    elif lane_is_parked(lane):
        lane_mark(slow, lane)
    found[0] = lane
    return OK


cdef int resolve_capture(SlowPath* slow, void* stream, uint64_t space_key, Lane** found) noexcept nogil:
    cdef Space* space
    cdef int status = space_of_capture(slow, stream, space_key, &space)
    if status != OK:
        return status
    cdef Lane* lane = space.lanes
    while lane != NULL and lane.stream != stream:
        lane = lane.next
    if lane == NULL:
        lane = lane_open(space, slow.pool, stream)
        if lane == NULL:
            return OUT_OF_HOST_MEMORY
        lane.stream_id = UNKNOWN_STREAM_ID
    found[0] = lane
    return OK


cdef Lane* lane_in_space(Space* space, Lane* ordinary) noexcept nogil:
    """Its part there; NULL without host memory. The stream's captures get the same lane. A later stream with its handle
    does not: that is in no order with it."""
    cdef Lane* lane = space.lanes
    while lane != NULL:
        if lane.stream == ordinary.stream and lane.stream_id in (ordinary.stream_id, UNKNOWN_STREAM_ID):
            break
        lane = lane.next
    if lane == NULL:
        lane = lane_open(space, space.pool, ordinary.stream)
    if lane != NULL:
        lane.stream_id = ordinary.stream_id
    return lane


cdef inline bint stream_is_idle(Context* context, Lane* lane) noexcept nogil:
    return lane.is_always_idle or context.driver.stream_query(context, lane.stream) == DRIVER_OK


cdef Lane* lane_seal(SlowPath* slow, Lane* lane, uint64_t* sequence) noexcept nogil:
    """Makes a fence after all the work now queued on a lane whose stream is alive. Returns the fence's lane."""
    cdef Context* context = &slow.pool.context
    cdef CaptureStatus capture
    cdef uint64_t stream_id
    cdef Space* space
    lane_wake(lane)
    if lane_defers_events(lane) or lane.is_graph or not slow.can_call:
        sequence[0] = lane_stamp(lane)
        return lane

    cdef int code = context.driver.stream_capture_status(context, lane.stream, &capture)
    cdef bint can_mark = code == DRIVER_OK and capture == NOT_CAPTURING
    if can_mark and not lane.attached:
        can_mark = context.driver.stream_id(context, lane.stream, &stream_id) == DRIVER_OK
        if can_mark and stream_id != lane.stream_id:    # another thread's own stream, which the legacy one follows
            return lane_seal(slow, &slow.pool.legacy, sequence)
    sequence[0] = lane_stamp(lane)
    if can_mark and not lane.space.reuses_in_order and stream_is_idle(context, lane):
        lane.clock += 1             # an idle stream needs no event, so the host can have the memory again at once
        lane_finish(lane, sequence[0])
    elif can_mark:
        lane_mark(slow, lane)      # if it fails, the lane is parked
    elif code == DRIVER_OK and capture == CAPTURING and not lane.attached:
        # Parked too. Noting the capture keeps the pool from waiting for the whole context, which would break it.
        space_of_capture(slow, lane.stream, 0, &space)
    return lane
