# Which space serves a request.
#
# A route claims some requests for a space: those of one thread, for a tag. The newest route that matches wins, and a
# request that none matches goes to the default space. A graph keeps to the space of its first request, whichever
# thread makes the later ones, so that all of its memory sleeps and wakes together.

from gpualloc.engine.state cimport Lane, PoolState, Route, Space

# Each takes the lock itself. The caller keeps the route where it is, until it has closed it.
cdef int route_open(PoolState* pool, Route* route) noexcept nogil
cdef void route_close(PoolState* pool, Route* route) noexcept nogil
cdef Route route_of_this_thread(Space* space) noexcept nogil

# The space with that name. If there is none it is made, or else `found` is NULL. It lasts as long as the pool.
cdef int pool_find_tag(PoolState* pool, const char* name, bint makes, Space** found) noexcept nogil
cdef Space* pool_next_tag(PoolState* pool, Space* tag) noexcept nogil       # NULL starts and ends the walk


cdef inline Space* space_routed_to(PoolState* pool, void* stream) noexcept nogil:
    cdef Route* route = pool.routes
    while route != NULL and not route.matches(route.data, stream):
        route = route.next
    return route.space if route != NULL else &pool.space


cdef inline Space* space_of_request(Lane* lane) noexcept nogil:
    if not lane.is_graph:
        return space_routed_to(lane.pool, lane.stream)
    if lane.space.lender == NULL:
        lane.space.lender = space_routed_to(lane.pool, lane.stream)
    return lane.space.lender
