# Which space serves a request.
#
# A route is an open `with pool.tag()`. Whoever opens routes also says which of them the calling code is inside, since
# that depends on Python's tasks and generators. A request that is inside none goes to the default space.

# Each takes the lock itself. The caller keeps the route where it is, until it has closed it.
cdef int route_open(PoolState* pool, Route* route, const Router* router) noexcept nogil
cdef void route_close(PoolState* pool, Route* route) noexcept nogil
cdef Space* pool_space_of_caller(PoolState* pool) noexcept nogil

# The space with that name. If there is none it is made, or else `found` is NULL. It lasts as long as the pool.
cdef int pool_find_tag(PoolState* pool, const char* name, bint makes, Space** found) noexcept nogil
cdef Space* pool_next_tag(PoolState* pool, Space* tag) noexcept nogil       # NULL starts and ends the walk
cdef bint space_has_pages_away(Space* space) noexcept nogil
