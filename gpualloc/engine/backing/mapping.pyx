# Mapping and unmapping pages. These touch no record of the pool's, so they do without its lock. But they take turns:
# no page may be unmapped from an old address while it is half mapped at a new one (see `set_access` in _driver.pxd).


cdef int grant_access(PoolState* pool, uintptr_t address, size_t size) noexcept nogil:
    """To the device and its peers."""
    cdef Context* context = &pool.context
    cdef Reach* peer = pool.order.home.next
    cdef int code = context.driver.set_access(context, address, size, context.ordinal)
    if pool.kind == PINNED_MEMORY:
        code = code or context.driver.set_access(context, address, size, HOST_LOCATION)
    while peer != NULL:
        code = code or context.driver.set_access(context, address, size, peer.context.ordinal)
        peer = peer.next
    return memory_status(code, "cuMemSetAccess")


cdef inline size_t span_of(Page* pages, size_t count) noexcept nogil:
    return pages[count - 1].address + pages[count - 1].size - pages[0].address


cdef int pages_install(PoolState* pool, Page* pages, size_t count) noexcept nogil:
    """For pages that adjoin in one region, and are all mapped or all unmapped: the driver does these with fewer calls.
    Each does nothing if they are so already, and keeps `is_mapped` true to the facts."""
    cdef Context* context = &pool.context
    cdef size_t mapped = 0
    cdef Page* page
    cdef int status = OK
    if pages[0].is_mapped:
        return OK
    pthread_mutex_lock(&pool.chores.mapping_turn)
    while status == OK and mapped < count:
        page = &pages[mapped]
        status = memory_status(context.driver.page_map(context, page.address, page.size, page.handle), "cuMemMap")
        page.is_mapped = status == OK
        mapped += page.is_mapped
    status = status or grant_access(pool, pages[0].address, span_of(pages, count))
    pthread_mutex_unlock(&pool.chores.mapping_turn)
    if status != OK:
        pages_withdraw(pool, pages, mapped)
    return status


cdef int unmap(PoolState* pool, uintptr_t address, size_t size) noexcept nogil:
    pthread_mutex_lock(&pool.chores.mapping_turn)
    cdef int code = pool.context.driver.page_unmap(&pool.context, address, size)
    pthread_mutex_unlock(&pool.chores.mapping_turn)
    return driver_status(code, "cuMemUnmap")


cdef int pages_vacate(PoolState* pool, Page* pages, size_t count) noexcept nogil:
    cdef size_t position
    if not pages[0].is_mapped:
        return OK
    cdef int status = unmap(pool, pages[0].address, span_of(pages, count))
    for position in range(count if status == OK else 0):
        pages[position].is_mapped = False
    return status


cdef int pages_withdraw(PoolState* pool, Page* pages, size_t count) noexcept nogil:
    """For one who cannot try again later."""
    return pages_vacate(pool, pages, count) and pages_vacate(pool, pages, count)
