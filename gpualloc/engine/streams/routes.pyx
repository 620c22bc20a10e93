cdef inline Space* space_routed_to(PoolState* pool, void* stream) noexcept nogil:
    cdef Route* route = pool.routes
    while route != NULL and not route.matches(route.data, stream):
        route = route.next
    return route.space if route != NULL else &pool.space


cdef inline Space* space_of_request(Lane* lane) noexcept nogil:
    if not lane.is_graph:
        return space_routed_to(lane.pool, lane.stream)
    if lane.space.loan.lender == NULL:
        lane.space.loan.lender = space_routed_to(lane.pool, lane.stream)
    return lane.space.loan.lender


cdef bint is_this_thread(void* thread, void* stream) noexcept nogil:
    return thread == this_thread()


cdef Route route_of_this_thread(Space* space) noexcept nogil:
    return Route(space, is_this_thread, this_thread(), NULL)


cdef int route_open(PoolState* pool, Route* route) noexcept nogil:
    if is_forked(pool):
        return FORKED
    cdef int* ticket = lock_acquire(&pool.lock)
    route.next = pool.routes
    pool.routes = route
    set_flag(pool, HAS_ROUTES, True)
    lock_release(ticket)
    return OK


cdef void route_close(PoolState* pool, Route* route) noexcept nogil:
    if is_forked(pool):
        return
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef Route** link = &pool.routes
    while link[0] != route:
        link = &link[0].next
    link[0] = route.next
    set_flag(pool, HAS_ROUTES, pool.routes != NULL)
    lock_release(ticket)


cdef int pool_find_tag(PoolState* pool, const char* name, bint makes, Space** found) noexcept nogil:
    if is_forked(pool):
        return FORKED
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef Space* space = pool.space.tag.next
    while space != NULL and strcmp(space.tag.name, name) != 0:
        space = space.tag.next
    found[0] = space_open_backed(pool, name) if space == NULL and makes else space
    lock_release(ticket)
    return OUT_OF_HOST_MEMORY if found[0] == NULL and makes else OK


cdef Space* pool_next_tag(PoolState* pool, Space* tag) noexcept nogil:
    cdef int* ticket = lock_acquire(&pool.lock)
    tag = tag.tag.next if tag != NULL else pool.space.tag.next
    lock_release(ticket)
    return tag
