from libc.stdint cimport UINT64_MAX
from libc.stdlib cimport calloc, free

from gpualloc._driver cimport Context
from gpualloc.engine.order.fences cimport lane_finish
from gpualloc.engine.runtime.failure cimport driver_status
from gpualloc.engine.runtime.platform cimport OK, OUT_OF_HOST_MEMORY, atomic_add, atomic_load
from gpualloc.engine.state cimport Lane




cdef int graphs_in_process = 0


cdef void count_graph(Arena* arena, int change) noexcept nogil:
    atomic_add(&graphs_in_process, change)
    atomic_add(&arena.graphs, change)


cdef void on_graph_destroyed(void* arena) noexcept nogil:
    count_graph(<Arena*>arena, -1)


cdef bint any_graph_exists() noexcept nogil:
    return atomic_load(&graphs_in_process) != 0


cdef int arena_of_capture(SlowPath* slow, void* stream, uint64_t key, Arena** found) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef Context* context = &pool.context
    cdef uint64_t capture_id
    cdef int status = driver_status(context.driver.capture_id(context, stream, &capture_id), "cuStreamGetCaptureInfo")
    if status != OK:
        return status

    cdef Arena* arena = pool.arenas
    while arena != NULL and not (arena.key == key if key != 0 else arena.capture_id == capture_id):
        arena = arena.next
    if arena == NULL:
        arena = <Arena*>calloc(1, sizeof(Arena))
        if arena == NULL:
            return OUT_OF_HOST_MEMORY
        arena.key = key
        arena.capture_id = UINT64_MAX
        arena.next = pool.arenas
        pool.arenas = arena

    found[0] = arena
    if arena.capture_id == capture_id:
        return OK
    count_graph(arena, 1)
    status = driver_status(
        context.driver.capture_retain(context, stream, on_graph_destroyed, arena), "cuGraphRetainUserObject"
    )
    if status == OK:
        arena.capture_id = capture_id
    else:
        count_graph(arena, -1)
    return status


cdef void arenas_reap(PoolState* pool) noexcept nogil:
    cdef Arena** link = &pool.arenas
    cdef Arena* arena
    cdef Lane* lane
    while link[0] != NULL:
        arena = link[0]
        if atomic_load(&arena.graphs) != 0:
            link = &arena.next
            continue
        lane = pool.lanes
        while lane != NULL:
            if lane.arena == arena:
                lane.arena = NULL
                lane_finish(lane, UINT64_MAX)
            lane = lane.next
        link[0] = arena.next
        free(arena)
