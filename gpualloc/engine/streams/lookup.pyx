cdef uint64_t UNKNOWN_STREAM_ID = UINT64_MAX
cdef double UNSEEN_CAPTURE_SECONDS = 2      # that one is assumed to go on after its last request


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
    # One that is kept alive cannot have passed its handle to another stream.
    cdef Lane* lane = &pool.anywhere if <uintptr_t>stream == ANY_STREAM else lane_attached_to(pool, stream)
    if lane == NULL and context.driver.stream_id(context, stream, &stream_id) == DRIVER_OK:
        lane = lane_with_id(pool, stream, stream_id)
    return lane if lane != NULL and lane.cache != NULL else NULL


cdef Lane* lane_open_with_id(PoolState* pool, void* stream, uint64_t stream_id) noexcept nogil:
    cdef Lane* lane = lane_open(&pool.space, pool, stream)
    if lane != NULL:
        lane.stream_id = stream_id
        table_add(&pool.lanes.by_stream, &lane.by_stream, <uintptr_t>stream)
    return lane


cdef int stream_status(int code, const char* call) noexcept nogil:
    if code == DRIVER_INVALID_HANDLE or code == DRIVER_INVALID_CONTEXT:
        return INVALID_STREAM
    return driver_status(code, call)


cdef int lane_resolve(SlowPath* slow, void* stream, uint64_t space_key, Lane** found) noexcept nogil:
    """The lane that work queued on `stream` now belongs to, opened if need be."""
    cdef Context* context = &slow.pool.context
    cdef CaptureStatus capture = NOT_CAPTURING
    if <uintptr_t>stream == ANY_STREAM:
        found[0] = &slow.pool.anywhere
        return OK
    cdef int code = context.driver.stream_capture_status(context, stream, &capture)
    slow.can_wait = code == DRIVER_OK and capture == NOT_CAPTURING
    slow.is_captured = capture != NOT_CAPTURING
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
    found[0] = lane
    return OK


cdef bint is_announced(SlowPath* slow) noexcept nogil:
    if slow.pool.context.is_watched or not watch_enter(&slow.pool.context):
        return True
    watch_leave()
    return False


cdef int resolve_capture(SlowPath* slow, void* stream, uint64_t space_key, Lane** found) noexcept nogil:
    cdef Space* space
    # Nothing will tell of its end, and its stream may be gone by the time that the pool would ask.
    if not is_announced(slow) and lane_attached_to(slow.pool, stream) == NULL:
        slow.pool.order.wary_until = seconds_now() + UNSEEN_CAPTURE_SECONDS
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
