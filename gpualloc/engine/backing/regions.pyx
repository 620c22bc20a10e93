from libc.stdint cimport UINT64_MAX
from libc.stdlib cimport calloc, free

from gpualloc._driver cimport Context
from gpualloc.engine.heap.index cimport index_insert, index_remove
from gpualloc.engine.heap.ranges cimport heap_add_region, heap_merge_into, heap_remove_region, heap_reserve_splits
from gpualloc.engine.heap.ranges cimport heap_split
from gpualloc.engine.order.fences cimport fence_has_finished
from gpualloc.engine.runtime.failure cimport driver_status, memory_status
from gpualloc.engine.runtime.platform cimport OK, OUT_OF_HOST_MEMORY, OUT_OF_MEMORY
from gpualloc.engine.state cimport EDGE, HOLE, LARGE_HEAP, MIB, RETIRING, Index, Region




cdef size_t LARGE_PAGE = 8 * MIB                    # mapping costs the same for a page of any size
cdef size_t ROOM_FOR_LARGE_PAGES = 1024 * MIB       # with less, the part-used pages would matter more
cdef size_t ADDRESSES_PER_BYTE = 4                  # moving pages leaves holes that only some later requests fit


cdef size_t regions_page_size(PoolState* pool, Heap* heap) noexcept nogil:
    """Fixed while the heap has a region."""
    if heap.regions != NULL:
        return heap.page_size
    if heap.number == LARGE_HEAP and min(pool.limit, pool.capacity) >= ROOM_FOR_LARGE_PAGES:
        return round_up(LARGE_PAGE, pool.context.granularity)
    return pool.context.granularity


cdef int regions_add(SlowPath* slow, Heap* heap, size_t size) noexcept nogil:
    cdef PoolState* pool = slow.pool
    cdef size_t wanted = max(size, min(pool.limit, pool.capacity) * ADDRESSES_PER_BYTE)
    heap.page_size = regions_page_size(pool, heap)
    cdef int status = reserve_region(pool, heap, round_up(wanted, heap.page_size))
    # Addresses are short, as under `ulimit -v`. The host needs them too, so the heap's grow by a quarter at a time.
    while status == OUT_OF_MEMORY and wanted > size:
        wanted = max(size, min(wanted // 2, heap.reserved // 4))
        status = reserve_region(pool, heap, round_up(wanted, heap.page_size))
    slow.lacks_addresses |= status == OUT_OF_MEMORY
    return status


cdef int reserve_region(PoolState* pool, Heap* heap, size_t size) noexcept nogil:
    cdef Context* context = &pool.context
    cdef Region* region = <Region*>calloc(1, sizeof(Region))
    cdef uint64_t* pages = <uint64_t*>calloc(size // heap.page_size, sizeof(uint64_t))
    cdef int status = OUT_OF_HOST_MEMORY
    if region != NULL and pages != NULL and heap_reserve_splits(pool, 1):
        region.size = size + heap.page_size     # the driver aligns it only to the smallest page
        status = memory_status(                 # waiting for retiring ranges may bring addresses back
            context.driver.address_reserve(context, region.size, &region.base), "cuMemAddressReserve"
        )
    if status != OK:
        free(region)
        free(pages)
        return status
    region.pages = pages
    region.edge.address = round_up(region.base, heap.page_size)
    region.edge.size = size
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


cdef uint64_t* regions_page(Heap* heap, uintptr_t address) noexcept nogil:
    cdef Region* region = heap.regions
    while address - region.base >= region.size:
        region = region.next
    return &region.pages[(address - region.edge.address) // heap.page_size]


cdef Block* regions_carve(PoolState* pool, Block* block, uintptr_t address, size_t size) noexcept nogil:
    """Unlists that part of a free range or a hole. Needs two reserved splits."""
    cdef Index* index = block.index
    index_remove(block)
    if block.address < address:
        block = heap_split(pool, block, address - block.address)
        index_insert(index, block.before)
    if block.size > size:
        index_insert(index, heap_split(pool, block, size))
    return block


cdef void regions_retire(Heap* heap, Block* block) noexcept nogil:
    """Queues an unlisted range, with one fence or none, whose pages have gone elsewhere."""
    block.state = RETIRING
    block.next = heap.retiring
    heap.retiring = block
    if fence_has_finished(&block.fence):
        heap.retiring_swept = UINT64_MAX


cdef int regions_unmap_retired(SlowPath* slow, Heap* heap) noexcept nogil:
    """Unmapping does not wait for kernels, so each range stays mapped until its fence is known to have finished."""
    cdef Context* context = &slow.pool.context
    cdef Block** link = &heap.retiring
    cdef Block* block
    cdef int status
    if heap.retiring_swept == slow.pool.progress:
        return OK
    while link[0] != NULL:
        block = link[0]
        if not fence_has_finished(&block.fence):
            link = &block.next
            continue
        status = driver_status(context.driver.page_unmap(context, block.address, block.size), "cuMemUnmap")
        if status != OK:
            return status
        link[0] = block.next
        list_hole(slow.pool, block)
    heap.retiring_swept = slow.pool.progress
    return OK


cdef int regions_grant_peer(SlowPath* slow, Heap* heap, int ordinal) noexcept nogil:
    cdef Context* context = &slow.pool.context
    cdef Region* region = heap.regions
    cdef Block* block
    cdef uintptr_t start, end
    cdef int status = OK
    while region != NULL:
        block = region.edge.after
        while block.state != EDGE and status == OK:
            start = round_up(block.address, heap.page_size)     # each page goes with the block that it starts in
            end = round_up(block.address + block.size, heap.page_size)
            if end > start and block.state != HOLE and block.state != RETIRING:
                status = driver_status(
                    context.driver.set_access(context, start, end - start, ordinal), "cuMemSetAccess"
                )
            block = block.after
        region = region.next
    return status
