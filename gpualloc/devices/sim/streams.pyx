# The simulated table's calls on streams, events and captures.

# A stream's handle is: a tag that no host address has, the low bits of its card's serial, its slot, and four zero bits.
# It has no generation, because the driver too gives a destroyed stream's handle to the next one.
cdef enum:
    TAG_SHIFT = 60
    CARD_SHIFT = 36
    SLOT_SHIFT = 4


cdef inline uintptr_t handle_prefix(Card* card) noexcept nogil:
    cdef uintptr_t tag = <uintptr_t>1 << (TAG_SHIFT - CARD_SHIFT)
    return tag | <uintptr_t>card.serial % tag


cdef inline uint32_t handle_slot(void* stream) noexcept nogil:
    return <uint32_t>(<uintptr_t>stream >> SLOT_SHIFT)


cdef bint is_of_another_card(Card* card, void* stream) noexcept nogil:
    return <uintptr_t>stream >> TAG_SHIFT == 1 and <uintptr_t>stream >> CARD_SHIFT != handle_prefix(card)


cdef Queue* created_queue(Card* card, void* stream) noexcept nogil:
    if <uintptr_t>stream >> CARD_SHIFT != handle_prefix(card) or <uintptr_t>stream % (1 << SLOT_SHIFT):
        return NULL
    return <Queue*>card.streams.slots[handle_slot(stream)].item if handle_slot(stream) < card.streams.used else NULL


cdef Queue* per_thread_queue(Sim* sim) noexcept nogil:
    cdef ThreadState* thread = this_thread()
    if thread.serial == 0:
        thread.serial = next_serial()
    cdef uint64_t id = <uint64_t>sim.serial << 32 | <uint64_t>thread.serial
    cdef Queue** link = &sim.per_thread
    cdef Queue* queue
    while link[0] != NULL and link[0].id != id:
        queue = link[0]
        if queue.refs == 1:  # idle, and its thread may be gone; it can be made again with the same id
            link[0] = queue.next_per_thread
            queue_drop(queue)
        else:
            link = &queue.next_per_thread
    if link[0] == NULL:
        link[0] = queue_new(sim, id, True)
    return link[0]


cdef int find_queue(Sim* sim, void* stream, Queue** queue) noexcept nogil:
    if <uintptr_t>stream <= PER_THREAD_STREAM:
        queue[0] = per_thread_queue(sim) if <uintptr_t>stream == PER_THREAD_STREAM else sim.legacy
        return DRIVER_OK
    queue[0] = created_queue(sim.card, stream)
    if queue[0] != NULL:
        return DRIVER_OK if queue[0].sim == sim else DRIVER_INVALID_CONTEXT
    if is_of_another_card(sim.card, stream):
        return DRIVER_INVALID_CONTEXT
    sim.card.dead_handles += 1
    return DRIVER_INVALID_HANDLE


cdef int begin_stream_call(Sim* sim, const char* name, int rules, void* stream, Queue** queue) noexcept nogil:
    """`begin_call`, which also finds the stream's queue."""
    if <uintptr_t>stream <= PER_THREAD_STREAM:  # these mean nothing without a current context
        rules &= ~ANYWHERE
    cdef int code = begin_call(sim, name, rules)
    if code == DRIVER_CONTEXT_DESTROYED and rules & ANYWHERE and lock_card(sim.card):
        sim.card.dead_handles += 1  # the stream died with its context, and the driver would follow its handle
        return end_call(sim, code)
    return code or end_on_failure(sim, find_queue(sim, stream, queue))


cdef inline int outcome(Sim* sim) noexcept nogil:
    if sim.deadlocked:
        sim.deadlocked = False
        return DRIVER_TIMEOUT
    return DRIVER_ILLEGAL_ADDRESS if sim.faulted else DRIVER_OK


cdef int synchronize(const Context* context) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "synchronize", 0)
    if code != DRIVER_OK:
        return code
    if break_captures(sim):
        return end_call(sim, DRIVER_CAPTURE_UNSUPPORTED)
    run_all(sim)
    return end_blocking_call(sim, outcome(sim))


cdef int stream_capture_status(const Context* context, void* stream, CaptureStatus* status) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Queue* queue
    cdef int code = begin_stream_call(sim, "stream_capture_status", ANYWHERE, stream, &queue)
    if code != DRIVER_OK:
        return code
    if queue == sim.legacy and blocking_stream_captures(sim):
        return end_call(sim, DRIVER_CAPTURE_IMPLICIT)
    if queue.capture == NULL:
        status[0] = NOT_CAPTURING
    else:
        status[0] = CAPTURE_BROKEN if queue.capture.broken else CAPTURING
    return end_call(sim, DRIVER_OK)


cdef int stream_id(const Context* context, void* stream, uint64_t* id) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Queue* queue
    cdef int code = begin_stream_call(sim, "stream_id", ANYWHERE, stream, &queue)
    if code != DRIVER_OK:
        return code
    code = check_not_capturing(queue)
    if code == DRIVER_OK:
        id[0] = queue.id
    return end_call(sim, code)


cdef bint stream_is_plausible(const Context* context, void* stream) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    if not lock_card(sim.card):
        return False
    count_call(sim.card, "stream_is_plausible")
    return end_call(sim, <uintptr_t>stream <= PER_THREAD_STREAM or is_of_another_card(sim.card, stream)
                    or created_queue(sim.card, stream) != NULL)


cdef int stream_check_context(const Context* context, void* stream) noexcept nogil:
    cdef Queue* queue
    cdef int code = begin_stream_call(sim_of(context), "stream_check_context", 0, stream, &queue)
    return code or end_call(sim_of(context), DRIVER_OK)


cdef int stream_create(const Context* context, bint blocking, void** stream) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "stream_create", 0)
    if code != DRIVER_OK:
        return code
    cdef uintptr_t slot = slots_add(&sim.card.streams, queue_new(sim, next_id(), blocking))
    stream[0] = <void*>(handle_prefix(sim.card) << CARD_SHIFT | slot << SLOT_SHIFT)
    return end_call(sim, DRIVER_OK)


cdef void remove_stream(Card* card, uint32_t slot) noexcept nogil:
    cdef Queue* queue = <Queue*>card.streams.slots[slot].item
    if queue.capture != NULL and queue.branch == 0:
        queue.capture.broken = True
    slots_remove(&card.streams, slot)
    queue_drop(queue)


cdef int stream_destroy(const Context* context, void* stream) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Queue* queue
    if sim.is_watched and <uintptr_t>stream > PER_THREAD_STREAM:
        watch_stream_ends(context.id, stream)
    cdef int code = begin_stream_call(sim, "stream_destroy", INFALLIBLE, stream, &queue)
    if code != DRIVER_OK:
        return code
    if <uintptr_t>stream <= PER_THREAD_STREAM:
        return end_call(sim, DRIVER_INVALID_HANDLE)
    remove_stream(sim.card, handle_slot(stream))
    return end_call(sim, DRIVER_OK)


cdef int begin_stream_wait(Sim* sim, const char* name, void* stream, Point* end) noexcept nogil:
    cdef Queue* queue
    cdef int code = begin_stream_call(sim, name, 0, stream, &queue)
    code = code or end_on_failure(sim, check_not_capturing(queue) or check_unsafe_call(sim))
    if code != DRIVER_OK:
        return code
    if queue == sim.legacy:
        queue_order_with_legacy(queue)
    end[0] = queue_end(queue)
    return DRIVER_OK


cdef int stream_query(const Context* context, void* stream) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Point end
    cdef int code = begin_stream_wait(sim, "stream_query", stream, &end)
    return code or end_call(sim, DRIVER_OK if point_reached(end) else DRIVER_NOT_READY)


cdef int stream_synchronize(const Context* context, void* stream) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Point end
    cdef int code = begin_stream_wait(sim, "stream_synchronize", stream, &end)
    if code != DRIVER_OK:
        return code
    run_until(sim, end)
    return end_blocking_call(sim, outcome(sim))


cdef inline Event* find_event(Sim* sim, void* event) noexcept nogil:
    return <Event*>handle_find(sim.card, &sim.card.events, <uintptr_t>event)


cdef int stream_wait_event(const Context* context, void* stream, void* handle) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Queue* queue
    cdef int code = begin_stream_call(sim, "stream_wait_event", 0, stream, &queue)
    if code != DRIVER_OK:
        return code
    cdef Event* event = find_event(sim, handle)
    code = DRIVER_INVALID_HANDLE if event == NULL else check_usable(queue)
    if code != DRIVER_OK or not event.recorded:
        return end_call(sim, code)
    if queue.capture != NULL or event.capture_id != 0:
        return end_call(sim, capture_wait(queue, event))
    queue_wait_for(queue, event.point)
    return end_call(sim, DRIVER_OK)


cdef int event_create(const Context* context, void** handle) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "event_create", 0)
    if code != DRIVER_OK:
        return code
    cdef Event* event = <Event*>zeroed(sizeof(Event))
    event.sim = sim
    handle[0] = <void*><uintptr_t>handle_add(&sim.card.events, event)
    return end_call(sim, DRIVER_OK)


cdef void remove_event(Card* card, uint32_t slot) noexcept nogil:
    cdef Event* event = <Event*>card.events.slots[slot].item
    slots_remove(&card.events, slot)
    point_assign(&event.point, Point(NULL, 0))
    free(event)


cdef int event_destroy(const Context* context, void* handle) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "event_destroy", INFALLIBLE)
    if code != DRIVER_OK:
        return code
    if find_event(sim, handle) == NULL:
        return end_call(sim, DRIVER_INVALID_HANDLE)
    remove_event(sim.card, <uint32_t><uintptr_t>handle)
    return end_call(sim, DRIVER_OK)


cdef int event_record(const Context* context, void* handle, void* stream) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Queue* queue
    cdef int code = begin_stream_call(sim, "event_record", 0, stream, &queue)
    if code != DRIVER_OK:
        return code
    cdef Event* event = find_event(sim, handle)
    code = DRIVER_INVALID_HANDLE if event == NULL or event.sim != sim else check_usable(queue)
    if code != DRIVER_OK:
        return end_call(sim, code)
    event.recorded = True
    if queue.capture != NULL:
        event.capture_id = queue.capture.id
        event.branch = queue.branch
        event.position = queue.capture.branches[queue.branch].length
    else:
        event.capture_id = 0
        queue_order_with_legacy(queue)
        point_assign(&event.point, queue_end(queue))
    return end_call(sim, DRIVER_OK)


cdef int event_record_context(const Context* context, void* handle) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "event_record_context", 0)
    if code != DRIVER_OK:
        return code
    cdef Event* event = find_event(sim, handle)
    cdef Queue* queue = sim.card.busy
    if not sim.card.has_context_events:
        return end_call(sim, DRIVER_NOT_SUPPORTED)
    if event == NULL or event.sim != sim:
        return end_call(sim, DRIVER_INVALID_HANDLE)
    if break_captures(sim):
        return end_call(sim, DRIVER_CAPTURE_UNSUPPORTED)
    while queue != NULL:
        if queue.sim == sim and queue.joined_by_fences < queue.submitted:
            queue.joined_by_fences = queue.submitted
            queue_wait_for(sim.fences, queue_end(queue))
        queue = queue.next_busy
    event.recorded, event.capture_id = True, 0
    point_assign(&event.point, queue_end(sim.fences))
    return end_call(sim, DRIVER_OK)


cdef int begin_event_wait(Sim* sim, const char* name, void* handle, Point* point) noexcept nogil:
    cdef int code = begin_call(sim, name, 0)
    cdef Graph* graph
    if code != DRIVER_OK:
        return code
    cdef Event* event = find_event(sim, handle)
    if event == NULL:
        return end_call(sim, DRIVER_INVALID_HANDLE)
    if event.capture_id != 0:
        graph = capture_with_id(sim, event.capture_id)
        if graph == NULL:
            return end_call(sim, DRIVER_INVALID_VALUE)
        graph.broken = True
        return end_call(sim, DRIVER_CAPTURED_EVENT)
    point[0] = event.point
    return end_on_failure(sim, check_unsafe_call(sim))


cdef int event_query(const Context* context, void* handle) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Point point
    cdef int code = begin_event_wait(sim, "event_query", handle, &point)
    return code or end_call(sim, DRIVER_OK if point_reached(point) else DRIVER_NOT_READY)


cdef int event_synchronize(const Context* context, void* handle) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Point point
    cdef int code = begin_event_wait(sim, "event_synchronize", handle, &point)
    if code != DRIVER_OK:
        return code
    run_until(sim, point)
    return end_blocking_call(sim, outcome(sim))


cdef int begin_capture_call(Sim* sim, const char* name, void* stream, Graph** graph) noexcept nogil:
    cdef Queue* queue
    cdef int code = begin_stream_call(sim, name, 0, stream, &queue)
    if code != DRIVER_OK:
        return code
    graph[0] = queue.capture
    return end_on_failure(sim, DRIVER_ILLEGAL_STATE if queue.capture == NULL else check_usable(queue))


cdef int capture_id(const Context* context, void* stream, uint64_t* id) noexcept nogil:
    cdef Graph* graph
    cdef int code = begin_capture_call(sim_of(context), "capture_id", stream, &graph)
    if code != DRIVER_OK:
        return code
    id[0] = graph.id
    return end_call(sim_of(context), DRIVER_OK)


cdef int capture_retain(const Context* context, void* stream, Destructor destructor, void* data) noexcept nogil:
    cdef Graph* graph
    cdef int code = begin_capture_call(sim_of(context), "capture_retain", stream, &graph)
    if code != DRIVER_OK:
        return code
    cdef UserObject* user_object = <UserObject*>zeroed(sizeof(UserObject))
    user_object[0] = UserObject(destructor, data, graph.keepsake.user_objects)
    graph.keepsake.user_objects = user_object
    return end_call(sim_of(context), DRIVER_OK)


cdef void destroy_streams_and_events(Sim* sim) noexcept nogil:
    cdef Card* card = sim.card
    cdef Queue* queue
    cdef uint32_t slot
    for slot in range(card.events.used):
        if card.events.slots[slot].item != NULL and (<Event*>card.events.slots[slot].item).sim == sim:
            remove_event(card, slot)
    for slot in range(card.streams.used):
        if card.streams.slots[slot].item != NULL and (<Queue*>card.streams.slots[slot].item).sim == sim:
            remove_stream(card, slot)
    while sim.per_thread != NULL:
        queue = sim.per_thread
        sim.per_thread = queue.next_per_thread
        queue_drop(queue)
