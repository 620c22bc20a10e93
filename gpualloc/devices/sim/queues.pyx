# Streams as queues of work, and the order between them. Nothing here runs any work.


cdef inline Point queue_end(Queue* queue) noexcept nogil:
    return Point(queue, queue.submitted)


cdef inline bint point_reached(Point point) noexcept nogil:
    return point.queue == NULL or point.queue.finished >= point.count


cdef Operation* operation_new(Sim* sim, OperationKind kind, size_t operand_count) noexcept nogil:
    cdef Operation* operation = <Operation*>zeroed(sizeof(Operation) + operand_count * sizeof(Operand))
    operation.kind = kind
    operation.refs = 1
    operation.sim = sim
    operation.operand_count = operand_count
    operation.operands = <Operand*>(operation + 1)
    return operation


cdef void operation_drop(Operation* operation) noexcept nogil:
    operation.refs -= 1
    if operation.refs:
        return
    if operation.kind == KERNEL or operation.kind == KEEPSAKE:  # these call out, which must wait for the unlock
        operation.next_garbage = operation.sim.card.garbage
        operation.sim.card.garbage = operation
    else:
        free(operation.staging)
        free(operation)


cdef void dispose_of(Operation* garbage, bint forget_kernels) noexcept nogil:
    """Frees a list taken from `Card.garbage`. Called without the mutex."""
    cdef Operation* operation
    cdef UserObject* user_object
    while garbage != NULL:
        operation, garbage = garbage, garbage.next_garbage
        if operation.kind == KERNEL and forget_kernels:
            forget_kernel(operation)
        while operation.user_objects != NULL:
            user_object = operation.user_objects
            operation.user_objects = user_object.next
            user_object.destructor(user_object.data)
            free(user_object)
        free(operation)


cdef Queue* queue_new(Sim* sim, uint64_t id, bint blocking) noexcept nogil:
    cdef Queue* queue = <Queue*>zeroed(sizeof(Queue))
    queue.sim = sim
    queue.refs = 1
    queue.id = id
    queue.blocking = blocking
    return queue


cdef void queue_drop(Queue* queue) noexcept nogil:
    queue.refs -= 1
    if queue.refs == 0:
        free(queue)


cdef void point_assign(Point* target, Point source) noexcept nogil:
    if source.queue != NULL:
        source.queue.refs += 1
    if target.queue != NULL:
        queue_drop(target.queue)
    target[0] = source


cdef void queue_append(Queue* queue, Operation* operation, Point awaited) noexcept nogil:
    """Adds an operation or, if that is NULL, a wait. Takes its own references."""
    cdef Card* card = queue.sim.card
    cdef Work* work = <Work*>zeroed(sizeof(Work))
    work.operation = operation
    if operation != NULL:
        operation.refs += 1
    point_assign(&work.awaited, awaited)
    card.tickets += 1
    work.ticket = card.tickets
    if queue.head == NULL:
        queue.head = work
        queue.refs += 1  # the busy list's
        queue.next_busy = card.busy
        card.busy = queue
    else:
        queue.tail.next = work
    queue.tail = work
    queue.submitted += 1


cdef void queue_wait_for(Queue* queue, Point point) noexcept nogil:
    if point.queue != queue and not point_reached(point):
        queue_append(queue, NULL, point)


cdef void queue_order_with_legacy(Queue* queue) noexcept nogil:
    """Adds the implicit waits between the legacy stream and blocking streams that precede any use of `queue`."""
    cdef Queue* legacy = queue.sim.legacy
    cdef Queue* other = queue.sim.card.busy
    if queue == legacy:
        while other != NULL:
            if other.blocking and other.sim == queue.sim and other.joined_by_legacy < other.submitted:
                other.joined_by_legacy = other.submitted
                queue_wait_for(legacy, queue_end(other))
            other = other.next_busy
    elif queue.blocking and queue.legacy_joined < legacy.submitted:
        queue.legacy_joined = legacy.submitted
        queue_wait_for(queue, queue_end(legacy))


cdef void queue_finish_head(Queue* queue) noexcept nogil:
    """`queues_settle` must follow before the mutex is released."""
    cdef Work* work = queue.head
    queue.head = work.next
    queue.finished += 1
    if work.operation != NULL:
        operation_drop(work.operation)
    point_assign(&work.awaited, Point(NULL, 0))
    free(work)


cdef bint head_needs_no_running(Queue* queue) noexcept nogil:
    if queue.head == NULL or queue.running:
        return False
    if not queue.sim.alive:
        return True
    if queue.head.operation == NULL:
        return point_reached(queue.head.awaited)
    return queue.head.operation.kind == KEEPSAKE


cdef void queues_settle(Card* card) noexcept nogil:
    """Retires waits that are over. Afterwards each busy queue starts with work to run, or a wait for some."""
    cdef bint changed = True
    cdef Queue** link
    cdef Queue* queue
    while changed:
        changed = False
        link = &card.busy
        while link[0] != NULL:
            queue = link[0]
            while head_needs_no_running(queue):
                queue_finish_head(queue)
                changed = True
            if queue.head == NULL:
                link[0] = queue.next_busy
                queue_drop(queue)
            else:
                link = &queue.next_busy
    card.steps += 1
    pthread_cond_broadcast(&card.progress)
