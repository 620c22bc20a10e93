# Which space serves a request.
#
# A route claims some requests for a space: those of one thread, for a tag. The newest route that matches wins, and a
# request that none matches goes to the default space. A graph keeps to the space of its first request, whichever
# thread makes the later ones, so that all of its memory sleeps and wakes together.

# Each takes the lock itself. The caller keeps the route where it is, until it has closed it.
cdef int route_open(PoolState* pool, Route* route) noexcept nogil
cdef void route_close(PoolState* pool, Route* route) noexcept nogil
cdef Route route_of_this_thread(Space* space) noexcept nogil

# The space with that name. If there is none it is made, or else `found` is NULL. It lasts as long as the pool.
cdef int pool_find_tag(PoolState* pool, const char* name, bint makes, Space** found) noexcept nogil
cdef Space* pool_next_tag(PoolState* pool, Space* tag) noexcept nogil       # NULL starts and ends the walk
