# The paged backing's addresses: reservations, and the holes in them.

cdef size_t ADDRESSES_PER_BYTE = 4                      # moving pages leaves holes that only some later requests fit
cdef size_t MOST_BYTES_FORESEEN = <size_t>1 << 40       # a heap that outgrows these reserves again
cdef size_t FIRST_BYTES_OF_TAG = <size_t>1 << 31


cdef int regions_add(SlowPath* slow, Heap* heap, size_t size) noexcept nogil:
    """Lists a hole of at least `size`."""
    cdef PoolState* pool = slow.pool
    cdef size_t wanted = max(size, min(most_possible(pool), MOST_BYTES_FORESEEN) * ADDRESSES_PER_BYTE)
    if heap.space.number != 0:      # or two hundred tags would take all the addresses that a process has
        wanted = min(wanted, max(heap.reserved + size, FIRST_BYTES_OF_TAG) * ADDRESSES_PER_BYTE)
    cdef int status = reserve_region(pool, heap, round_up(wanted, pool.context.granularity))
    # Addresses are short, as under `ulimit -v`. The host needs them too, so the heap's grow by a quarter at a time.
    while status == OUT_OF_MEMORY and wanted > size:
        wanted = max(size, min(wanted // 2, heap.reserved // 4))
        status = reserve_region(pool, heap, round_up(wanted, pool.context.granularity))
    slow.lacks_addresses |= status == OUT_OF_MEMORY
    return status


cdef int reserve_region(PoolState* pool, Heap* heap, size_t size) noexcept nogil:
    cdef Context* context = &pool.context
    cdef Region* region = <Region*>calloc(1, sizeof(Region))
    cdef Granule* granules = granules_create(pool, size)
    cdef int status = OUT_OF_HOST_MEMORY
    if region != NULL and granules != NULL and heap_reserve_splits(pool, 1, 0):
        status = memory_status(                 # waiting for retiring ranges may bring addresses back
            context.driver.address_reserve(context, size, &region.base), "cuMemAddressReserve"
        )
    if status != OK:
        free(region)
        granules_destroy(pool, granules, size)
        return status
    region.granules = granules
    region.edge.address = region.base
    region.edge.size = region.size = size
    regions_list_hole(pool, heap_add_region(pool, heap, region))
    return OK


cdef void regions_list_hole(PoolState* pool, Block* block) noexcept nogil:
    """An unlisted range with no page."""
    block.state = HOLE
    block.lane = NULL
    heap_merge_into(pool, &block.heap.holes, block)


cdef int regions_drop_unused(SlowPath* slow, Heap* heap) noexcept nogil:
    """Releases the lock meanwhile."""
    cdef Region* region = heap.regions
    cdef Region* following
    while region != NULL:
        following = region.next
        if region.edge.after == region.edge.before and region.edge.after.state == HOLE:
            stray_add(slow.pool, Stray(NULL, region.base, 0, region.size, 0, False, NULL, 0))
            index_remove(region.edge.after)
            heap_remove_region(slow.pool, region)
        region = following
    return chores_do(slow)


cdef size_t regions_list_pages(PoolState* pool, Heap* heap, Page* pages) noexcept nogil:
    """With NULL, only counts."""
    cdef Region* region = heap.regions
    cdef size_t count = 0
    cdef uintptr_t address
    cdef Block* block
    cdef Page page
    while region != NULL:
        block, address = region.edge.after, region.base
        while block.state != EDGE:
            if has_no_page(block):
                address = block.address + block.size
            while address < block.address + block.size:
                page = page_at(pool, heap, address)
                if pages != NULL:
                    pages[count] = page
                count += 1
                address += page.size
            block = block.after
        region = region.next
    return count


cdef int regions_grant_peer(SlowPath* slow, Heap* heap, int ordinal) noexcept nogil:
    cdef Context* context = &slow.pool.context
    cdef Page* pages = <Page*>malloc((regions_list_pages(slow.pool, heap, NULL) + 1) * sizeof(Page))
    cdef size_t position
    cdef int code = DRIVER_OK
    if pages == NULL:
        return OUT_OF_HOST_MEMORY
    for position in range(regions_list_pages(slow.pool, heap, pages)):
        if pages[position].is_mapped:
            code = code or context.driver.set_access(context, pages[position].address, pages[position].size, ordinal)
    free(pages)
    return driver_status(code, "cuMemSetAccess")
