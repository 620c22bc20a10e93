from libc.stdint cimport uint32_t
from libc.stdlib cimport calloc, free

from gpualloc._driver cimport Context
from gpualloc.engine.heap.index cimport index_remove
from gpualloc.engine.heap.ranges cimport heap_add_region, heap_merge_into, heap_remove_region, heap_reserve_splits
from gpualloc.engine.order.fences cimport fence_has_finished
from gpualloc.engine.runtime.failure cimport driver_status, memory_status
from gpualloc.engine.runtime.platform cimport OK, OUT_OF_HOST_MEMORY, OUT_OF_MEMORY, lowest_bit
from gpualloc.engine.state cimport EDGE, HEAP_COUNT, HOLE, RETIRING, Granule, Lane, Region

cdef size_t ADDRESSES_PER_BYTE = 4                      # moving pages leaves holes that only some later requests fit
cdef size_t MOST_BYTES_FORESEEN = <size_t>1 << 40       # a heap that outgrows these reserves again


cdef int regions_add(SlowPath* slow, Heap* heap, size_t size) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef size_t wanted = max(size, min(pool.limit, pool.capacity, MOST_BYTES_FORESEEN) * ADDRESSES_PER_BYTE)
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
    cdef Granule* granules = <Granule*>calloc(size // context.granularity, sizeof(Granule))
    cdef int status = OUT_OF_HOST_MEMORY
    if region != NULL and granules != NULL and heap_reserve_splits(pool, 1, 0):
        status = memory_status(                 # waiting for retiring ranges may bring addresses back
            context.driver.address_reserve(context, size, &region.base), "cuMemAddressReserve"
        )
    if status != OK:
        free(region)
        free(granules)
        return status
    region.granules = granules
    region.edge.address = region.base
    region.edge.size = region.size = size
    list_hole(pool, heap_add_region(pool, heap, region))
    return OK


cdef void list_hole(PoolState* pool, Block* block) noexcept nogil:
    block.state = HOLE
    block.fence.lane = NULL
    heap_merge_into(pool, &block.heap.holes, block)


cdef int regions_drop_unused(SlowPath* slow, Heap* heap) noexcept nogil:
    cdef Context* context = &slow.pool.context
    cdef Region* region = heap.regions
    cdef Region* following
    cdef int status
    while region != NULL:
        following = region.next
        if region.edge.after == region.edge.before and region.edge.after.state == HOLE:
            status = driver_status(context.driver.address_free(context, region.base, region.size), "cuMemAddressFree")
            if status != OK:
                return status
            index_remove(region.edge.after)
            heap_remove_region(slow.pool, region)
        region = following
    return OK


cdef Granule* granule_at(PoolState* pool, Heap* heap, uintptr_t address) noexcept nogil:
    cdef Region* region = heap.regions
    while address - region.base >= region.size:
        region = region.next
    return &region.granules[(address - region.base) >> lowest_bit(pool.context.granularity)]


cdef Page page_at(PoolState* pool, Heap* heap, uintptr_t address) noexcept nogil:
    cdef Granule* granule = granule_at(pool, heap, address)
    cdef size_t unit = pool.context.granularity
    return Page(granule.page, (address & ~(unit - 1)) - granule.position * unit, granule.count * unit)


cdef void regions_note_page(PoolState* pool, Heap* heap, Page page) noexcept nogil:
    cdef Granule* granules = granule_at(pool, heap, page.address)
    cdef uint32_t position, count = page.size // pool.context.granularity
    for position in range(count):
        granules[position] = Granule(page.handle, position, count)


cdef void regions_retire(Block* block) noexcept nogil:
    """Queues an unlisted range whose pages have gone elsewhere. Unmapping does not wait for kernels, so a range with a
    fence, which must be its lane's latest, stays mapped until that has finished."""
    cdef Lane* lane = block.fence.lane
    block.state = RETIRING
    if fence_has_finished(&block.fence):
        block.next = block.heap.retired
        block.heap.retired = block
        return
    block.next = NULL
    if lane.oldest_retiring == NULL:
        lane.oldest_retiring = block
    else:
        lane.newest_retiring.next = block
    lane.newest_retiring = block


cdef int regions_unmap_retired(SlowPath* slow) noexcept nogil:
    cdef Context* context = &slow.pool.context
    cdef Heap* heap
    cdef Block* block
    cdef int number, status
    for number in range(HEAP_COUNT):
        heap = &slow.pool.space.heaps[number]
        while heap.retired != NULL:
            block = heap.retired
            status = driver_status(context.driver.page_unmap(context, block.address, block.size), "cuMemUnmap")
            if status != OK:
                return status
            heap.retired = block.next
            list_hole(slow.pool, block)
    return OK


cdef bint is_backed(Block* block) noexcept nogil:
    return block.state != HOLE and block.state != RETIRING and block.state != EDGE


cdef int regions_grant_peer(SlowPath* slow, Heap* heap, int ordinal) noexcept nogil:
    cdef Context* context = &slow.pool.context
    cdef Region* region = heap.regions
    cdef Block* block
    cdef uintptr_t start = 0
    cdef int status = OK
    while region != NULL:
        block = region.edge.after
        while block.state != EDGE and status == OK:
            if is_backed(block) and not is_backed(block.before):
                start = block.address
            if is_backed(block) and not is_backed(block.after):
                status = driver_status(
                    context.driver.set_access(context, start, block.address + block.size - start, ordinal),
                    "cuMemSetAccess",
                )
            block = block.after
        region = region.next
    return status
