cdef bint export_is_live(PoolState* pool, BlockHandle* handle) noexcept nogil:
    if is_forked(pool):
        return False
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef bint is_live = is_held_by(handle, pool)
    lock_release(ticket)
    return is_live


cdef int export_begin(PoolState* pool, BlockHandle* handle, Space** space) noexcept nogil:
    space[0] = NULL
    if is_forked(pool):
        return FORKED
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef bint is_live = is_held_by(handle, pool)
    if is_live and not block_is_away(block_of(handle)):
        space[0] = block_of(handle).heap.space
        space[0].tag.exported_bytes += handle.nbytes
    lock_release(ticket)
    return OK if is_live else INVALID_ARGUMENT


cdef int export_page(PoolState* pool, BlockHandle* handle, uintptr_t address, ExportedPage* page) noexcept nogil:
    cdef SlowPath slow
    cdef Page found
    cdef int status = slow_path_begin(&slow, pool)
    if status == FORKED:
        return status
    if not is_held_by(handle, pool) or address - <uintptr_t>handle.ptr >= handle.nbytes:
        status = INVALID_ARGUMENT
    if status == OK:
        found = page_at(pool, block_of(handle).heap, address)
        page.address, page.size = found.address, found.size
        status = driver_status(pool.context.driver.page_export(&pool.context, found.handle, &page.descriptor),
                               "cuMemExportToShareableHandle")
    slow_path_end(&slow)
    return status


cdef void export_end(Space* space, size_t nbytes) noexcept nogil:
    if is_forked(space.pool) or is_exiting():
        return
    cdef int* ticket = lock_acquire(&space.pool.lock)
    space.tag.exported_bytes -= nbytes
    lock_release(ticket)


cdef uintptr_t allocation_of(PoolState* pool, BlockHandle* handle) noexcept nogil:
    if is_forked(pool):
        return 0
    cdef int* ticket = lock_acquire(&pool.lock)
    cdef Block* block = block_of(handle)
    while block.before.state != EDGE:
        block = block.before
    cdef uintptr_t start = block.address
    lock_release(ticket)
    return start
