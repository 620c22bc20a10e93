# Stream capture in global mode: what it records, what breaks it, and how its graph is launched.
# Called with the mutex held.


cdef bint break_captures(Sim* sim, bint only_blocking=False) noexcept nogil:
    """Whether the context had any. `only_blocking` spares those in which no blocking stream takes part."""
    cdef bint found = False
    cdef Graph* graph = sim.card.captures
    while graph != NULL:
        if graph.sim == sim and (not only_blocking or graph.has_blocking_branch):
            graph.broken = found = True
        graph = graph.next_capture
    return found


cdef int check_unsafe_call(Sim* sim) noexcept nogil:
    """For the calls that are UNSAFE."""
    return DRIVER_CAPTURE_UNSUPPORTED if not this_thread().relaxed and break_captures(sim) else DRIVER_OK


cdef bint blocking_stream_captures(Sim* sim) noexcept nogil:
    cdef Graph* graph = sim.card.captures
    while graph != NULL and not (graph.sim == sim and graph.has_blocking_branch):
        graph = graph.next_capture
    return graph != NULL


cdef int check_usable(Queue* queue) noexcept nogil:
    if queue.capture != NULL:
        return DRIVER_CAPTURE_INVALIDATED if queue.capture.broken else DRIVER_OK
    if queue == queue.sim.legacy and break_captures(queue.sim, only_blocking=True):
        return DRIVER_CAPTURE_IMPLICIT
    return DRIVER_OK


cdef int check_not_capturing(Queue* queue) noexcept nogil:
    if queue.capture == NULL:
        return check_usable(queue)
    queue.capture.broken = True
    return DRIVER_CAPTURE_UNSUPPORTED


cdef Graph* capture_with_id(Sim* sim, uint64_t id) noexcept nogil:
    cdef Graph* graph = sim.card.captures
    while graph != NULL and graph.id != id:
        graph = graph.next_capture
    return graph


cdef void add_branch(Graph* graph, Queue* queue) noexcept nogil:
    graph.branches = <Branch*>with_room(graph.branches, graph.branch_count, sizeof(Branch))
    graph.branches[graph.branch_count] = Branch(queue, 0, 0)
    graph.has_blocking_branch |= queue.blocking
    queue.refs += 1
    queue.capture = graph
    queue.branch = graph.branch_count
    graph.branch_count += 1


cdef void add_node(Queue* queue, Operation* operation, size_t awaited_branch, size_t awaited_position) noexcept nogil:
    cdef Graph* graph = queue.capture
    graph.branches[queue.branch].length += 1
    graph.nodes = <Node*>with_room(graph.nodes, graph.node_count, sizeof(Node))
    graph.nodes[graph.node_count] = Node(
        operation, queue.branch, graph.branches[queue.branch].length, awaited_branch, awaited_position
    )
    graph.node_count += 1


cdef int submit(Queue* queue, Operation* operation) noexcept nogil:
    """Queues or captures `operation`, and takes the caller's reference to it even on failure."""
    cdef int code = check_usable(queue)
    if code == DRIVER_OK and queue.capture != NULL:
        add_node(queue, operation, 0, 0)
        return DRIVER_OK
    if code == DRIVER_OK:
        queue_order_with_legacy(queue)
        queue_append(queue, operation, Point(NULL, 0))
    operation_drop(operation)
    return code


cdef int capture_wait(Queue* queue, Event* event) noexcept nogil:
    """A wait in which the stream, the event or both belong to a capture."""
    if event.capture_id == 0:
        queue.capture.broken = True
        return DRIVER_CAPTURE_ISOLATION
    cdef Graph* graph = capture_with_id(queue.sim, event.capture_id)
    if graph == NULL:
        return DRIVER_INVALID_VALUE
    if graph.broken:
        return DRIVER_CAPTURE_INVALIDATED
    if queue == queue.sim.legacy:
        graph.broken = True
        return DRIVER_CAPTURE_IMPLICIT
    if queue.capture == NULL:
        add_branch(graph, queue)
    elif queue.capture != graph:
        graph.broken = queue.capture.broken = True
        return DRIVER_CAPTURE_MERGE
    add_node(queue, NULL, event.branch, event.position)
    return DRIVER_OK


cdef int capture_begin(Queue* queue, Graph** out) noexcept nogil:
    if queue == queue.sim.legacy:
        return DRIVER_CAPTURE_UNSUPPORTED
    if queue.capture != NULL:
        return DRIVER_ILLEGAL_STATE
    cdef Graph* graph = <Graph*>zeroed(sizeof(Graph))
    graph.sim = queue.sim
    graph.id = next_id()
    graph.keepsake = operation_new(queue.sim, KEEPSAKE, 0)
    graph.next_capture = queue.sim.card.captures
    queue.sim.card.captures = graph
    add_branch(graph, queue)
    out[0] = graph
    return DRIVER_OK


cdef bint is_joined(Graph* graph) noexcept nogil:
    """Whether the end of the origin stream depends on every operation."""
    cdef Node* node
    cdef Branch* awaited
    cdef size_t index
    graph.branches[0].joined = graph.branches[0].length
    for index in reversed(range(graph.node_count)):
        node = &graph.nodes[index]
        if node.position > graph.branches[node.branch].joined:
            if node.operation != NULL:
                return False
        elif node.operation == NULL:
            awaited = &graph.branches[node.awaited_branch]
            awaited.joined = max(awaited.joined, node.awaited_position)
    return True


cdef int capture_end(Graph* graph) noexcept nogil:
    cdef Graph** link = &graph.sim.card.captures
    cdef size_t index
    while link[0] != NULL and link[0] != graph:
        link = &link[0].next_capture
    if link[0] == NULL:
        return DRIVER_ILLEGAL_STATE
    link[0] = graph.next_capture
    for index in range(graph.branch_count):
        graph.branches[index].queue.capture = NULL
        queue_drop(graph.branches[index].queue)
        graph.branches[index].queue = NULL
    if graph.broken:
        return DRIVER_CAPTURE_INVALIDATED
    return DRIVER_OK if is_joined(graph) else DRIVER_CAPTURE_UNJOINED


cdef int graph_launch(Graph* graph, Queue* queue) noexcept nogil:
    """Each branch runs on a queue of its own, so that a wait missing inside the graph shows too."""
    cdef int code = check_not_capturing(queue)
    cdef Node* node
    cdef Point awaited
    cdef size_t index
    if code != DRIVER_OK:
        return code
    if capture_with_id(graph.sim, graph.id) != NULL:
        return DRIVER_ILLEGAL_STATE
    queue_order_with_legacy(queue)
    queue_wait_for(queue, graph.last_launch)
    for index in range(graph.branch_count):
        graph.branches[index].queue = queue_new(queue.sim, 0, False)
        queue_append(graph.branches[index].queue, NULL, queue_end(queue))
    for index in range(graph.node_count):
        node = &graph.nodes[index]
        awaited = Point(NULL, 0)
        if node.operation == NULL:  # one further along than its position, for the wait that each branch starts with
            awaited = Point(graph.branches[node.awaited_branch].queue, node.awaited_position + 1)
        queue_append(graph.branches[node.branch].queue, node.operation, awaited)
    for index in range(graph.branch_count):
        queue_wait_for(queue, queue_end(graph.branches[index].queue))
        queue_drop(graph.branches[index].queue)
        graph.branches[index].queue = NULL
    queue_append(queue, graph.keepsake, Point(NULL, 0))
    point_assign(&graph.last_launch, queue_end(queue))
    queues_settle(queue.sim.card)
    return DRIVER_OK


cdef void graph_destroy(Graph* graph) noexcept nogil:
    cdef size_t index
    capture_end(graph)  # if it is still under way
    for index in range(graph.node_count):
        if graph.nodes[index].operation != NULL:
            operation_drop(graph.nodes[index].operation)
    operation_drop(graph.keepsake)
    point_assign(&graph.last_launch, Point(NULL, 0))
    free(graph.nodes)
    free(graph.branches)
    free(graph)
