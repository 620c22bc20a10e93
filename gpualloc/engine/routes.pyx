from libc.string cimport strcmp

from gpualloc.engine.runtime.platform cimport FORKED, OK, OUT_OF_HOST_MEMORY, lock_acquire, lock_release, this_thread
from gpualloc.engine.runtime.slow_path cimport is_forked, set_flag
from gpualloc.engine.space cimport space_open_backed
from gpualloc.engine.state cimport HAS_ROUTES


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
    cdef Space* space = pool.space.next_backed
    while space != NULL and strcmp(space.name, name) != 0:
        space = space.next_backed
    found[0] = space_open_backed(pool, name) if space == NULL and makes else space
    lock_release(ticket)
    return OUT_OF_HOST_MEMORY if found[0] == NULL and makes else OK


cdef Space* pool_next_tag(PoolState* pool, Space* tag) noexcept nogil:
    cdef int* ticket = lock_acquire(&pool.lock)
    tag = tag.next_backed if tag != NULL else pool.space.next_backed
    lock_release(ticket)
    return tag
