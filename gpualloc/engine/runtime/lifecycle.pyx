from libc.stdint cimport SIZE_MAX, uint64_t
from libc.stdlib cimport calloc, free

from gpualloc._driver cimport DEVICE_MEMORY, MANAGED_MEMORY
from gpualloc.engine.backing.regions cimport regions_grant_peer
from gpualloc.engine.heap.store cimport store_destroy
from gpualloc.engine.observe.recorder cimport ACTION_ALLOCATE, recorder_write
from gpualloc.engine.observe.survey cimport block_stream, first_block, following_block
from gpualloc.engine.order.lanes cimport lane_attach, lane_open, lanes_destroy
from gpualloc.engine.policy.budget cimport budget_watch_limit
from gpualloc.engine.policy.trim cimport pool_trim, trim_to_budget
from gpualloc.engine.runtime.platform cimport FORKED, INVALID_ARGUMENT, OK, is_exiting, lock_acquire, lock_init
from gpualloc.engine.runtime.platform cimport lock_release
from gpualloc.engine.runtime.registry cimport registry_add, registry_hold, registry_is_abandoned, registry_next
from gpualloc.engine.runtime.registry cimport registry_pin, registry_remove
from gpualloc.engine.runtime.slow_path cimport is_forked, set_flag, slow_path_begin, slow_path_end
from gpualloc.engine.state cimport ALIGNMENT, CAPS_IDLE, DEBUGGING, EXACT, HEAP_COUNT, LARGE_HEAP, LIVE, PAGED
from gpualloc.engine.state cimport SMALL_HEAP, SMALL_LIMIT, WANT_SITES, WATCH_CONTEXT, Block, Fence, SlowPath




cdef extern from "<unistd.h>" nogil:
    long sysconf(int name)
    enum:
        _SC_PAGESIZE
        _SC_PHYS_PAGES


cdef size_t capacity_of(const Context* context, MemoryKind kind) noexcept nogil:
    if kind == DEVICE_MEMORY:
        return context.total_bytes
    cdef size_t host_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)
    return host_bytes + context.total_bytes if kind == MANAGED_MEMORY else host_bytes


cdef PoolState* pool_create(const Context* context, MemoryKind kind, Backing backing,
                            SiteFinder find_site) noexcept nogil:
    cdef int number
    pools_reap()
    cdef PoolState* pool = <PoolState*>calloc(1, sizeof(PoolState))
    if pool == NULL:
        return NULL
    pool.legacy = lane_open(pool, NULL)
    if pool.legacy == NULL:
        free(pool)
        return NULL
    pool.context = context[0]
    pool.kind = kind
    pool.backing = backing
    pool.find_site = find_site
    pool.flags = 0 if backing == PAGED else WATCH_CONTEXT
    pool.reuses_in_order = kind == DEVICE_MEMORY
    pool.rounding = 0 if backing == EXACT else ALIGNMENT - 1
    pool.bin_limit = SMALL_LIMIT if pool.reuses_in_order and backing != EXACT else 0
    pool.capacity = capacity_of(context, kind)
    pool.limit = pool.idle_limit = SIZE_MAX
    pool.blocks.node_size = sizeof(Block)
    pool.fences.node_size = sizeof(Fence)
    for number in range(HEAP_COUNT):
        pool.heaps[number].number = number
    lane_attach(pool.legacy, 1)
    lock_init(&pool.lock)
    context.driver.retain(context)
    registry_add(pool)
    return pool


cdef bint is_spent(PoolState* pool) noexcept nogil:
    cdef size_t released
    pool_trim(pool, 0, &released)
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef bint is_empty = pool.heaps[SMALL_HEAP].regions == NULL and pool.heaps[LARGE_HEAP].regions == NULL
    is_empty = is_empty and pool.arenas == NULL
    lock_release(ticket)
    return is_empty


cdef void destroy(PoolState* pool) noexcept nogil:
    cdef Context* context = &pool.context
    cdef SlowPath slow
    slow_path_begin(&slow, pool)
    lanes_destroy(&slow)
    if pool.inspection_stream != NULL and slow.can_call:
        context.driver.stream_destroy(context, pool.inspection_stream)
    slow_path_end(&slow)
    context.driver.release(context)
    store_destroy(&pool.blocks)
    store_destroy(&pool.fences)
    free(pool)


cdef void pools_reap() noexcept nogil:
    cdef PoolState* pool = registry_next(NULL)
    cdef PoolState* candidate
    while pool != NULL:
        if not (registry_is_abandoned(pool) and is_spent(pool) and registry_pin(pool)):
            pool = registry_next(pool)
            continue
        candidate, pool = pool, registry_next(pool)
        if registry_remove(candidate):
            destroy(candidate)


cdef void pool_release(PoolState* pool) noexcept nogil:
    if not is_forked(pool) and not is_exiting():
        registry_hold(pool, -1)
        pools_reap()


cdef int pool_set_budget(PoolState* pool, size_t* setting, size_t value) noexcept nogil:
    cdef SlowPath slow
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return status
    if status == OK:
        setting[0] = value
        budget_watch_limit(pool)
        status = trim_to_budget(&slow)
    slow_path_end(&slow)
    return status


cdef void pool_cap_idle(PoolState* pool, size_t idle_limit) noexcept nogil:
    cdef int* ticket = lock_acquire(&pool.lock)
    pool.idle_limit = idle_limit
    set_flag(pool, CAPS_IDLE, True)
    lock_release(ticket)


cdef void pool_start_debugging(PoolState* pool) noexcept nogil:
    if is_forked(pool):
        return
    cdef int* ticket = lock_acquire(&pool.lock)
    set_flag(pool, DEBUGGING, True)
    lock_release(ticket)


cdef int pool_grant_peer(PoolState* pool, int ordinal) noexcept nogil:
    """Peer access that a context enables covers whole allocations, but not mapped pages."""
    cdef SlowPath slow
    cdef int number
    if not 0 <= ordinal < 64:
        return INVALID_ARGUMENT
    cdef uint64_t peer = <uint64_t>1 << ordinal
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return status
    if pool.backing == PAGED and ordinal != pool.context.ordinal and not pool.peers & peer:
        for number in range(HEAP_COUNT):
            status = status or regions_grant_peer(&slow, &pool.heaps[number], ordinal)
        if status == OK:
            pool.peers |= peer
    slow_path_end(&slow)
    return status


cdef bint pool_start_recording(PoolState* pool, Recorder* recorder, bint with_sites) noexcept nogil:
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef bint can_start = pool.recorder == NULL
    cdef Block* block = first_block(pool) if can_start else NULL
    while block != NULL:
        if block.state == LIVE:
            recorder_write(recorder, ACTION_ALLOCATE, block.address, block.requested, block_stream(block), block.site)
        block = following_block(pool, block)
    if can_start:
        pool.recorder = recorder
        set_flag(pool, WANT_SITES, with_sites)
    lock_release(ticket)
    return can_start


cdef Recorder* pool_stop_recording(PoolState* pool) noexcept nogil:
    if is_forked(pool):             # its buffer is the parent's to write
        return NULL
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef Recorder* recorder = pool.recorder
    pool.recorder = NULL
    set_flag(pool, WANT_SITES, False)
    lock_release(ticket)
    return recorder
