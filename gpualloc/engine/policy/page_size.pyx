from gpualloc.engine.state cimport HUGE_HEAP, HUGE_LEAST, MIB, SMALL_HEAP

# A page is at most this part of the room that the pool has never needed, so pages shrink as a limit or the end of the
# card comes near. docs/guarantees.md promises these sizes.
cdef double LARGE_PAGES_IN_ROOM = 1024
cdef double HUGE_PAGES_IN_ROOM = 128
cdef double LARGEST_PAGE = 512 * MIB        # beyond it, releasing costs more for the bytes than for the page
# Even with no room left. Smaller pages would add more to the time of filling the card than they could save of it.
cdef double MOST_PAGES_IN_POOL = 8192
cdef double MOST_PAGES_IN_REQUEST = 128

cdef double LARGE_PAGES_IN_DEMAND = 8       # a pool that is still tiny grows in small steps
cdef double HUGE_PAGES_IN_DEMAND = 128
cdef double HUGE_PAGES_IN_REQUEST = 16
cdef double REQUESTS_IN_REGROWN_PAGE = 4    # up to the demand before a trim: many programs trim at every step

# A pool that serves many requests for each page that it maps can afford small pages. Credit is counted in pages.
cdef double ALLOCATIONS_PER_PAGE = 35       # so they cost a pair 2 us at most, about what the driver's own pool takes
cdef double HALVING_CREDIT = 60             # pages are half as large with this much, and a third with twice as much
cdef double MOST_CREDIT = 1024              # either way, so that a program that changes its ways is soon followed


cdef inline double page_credit(PoolState* pool, Space* space) noexcept nogil:
    cdef double earned = (pool.counters.allocations - space.credited_allocations) / ALLOCATIONS_PER_PAGE
    return min(space.page_credit + earned, MOST_CREDIT)


cdef void page_credit_spend(PoolState* pool, Space* space, size_t pages) noexcept nogil:
    space.page_credit = max(page_credit(pool, space) - pages, -MOST_CREDIT)
    space.credited_allocations = pool.counters.allocations


cdef size_t in_granules(PoolState* pool, double size) noexcept nogil:
    return max(<size_t>size // pool.context.granularity, 1) * pool.context.granularity


cdef size_t largest_page_of(PoolState* pool, Heap* heap) noexcept nogil:
    cdef double bound = min(pool.limit, pool.capacity)
    if heap.number == HUGE_HEAP:
        return in_granules(pool, min(LARGEST_PAGE, bound / HUGE_PAGES_IN_ROOM))
    return in_granules(pool, 0 if heap.number == SMALL_HEAP else min(<double>HUGE_LEAST, bound / LARGE_PAGES_IN_ROOM))


cdef size_t page_size_for(PoolState* pool, Heap* heap, size_t size) noexcept nogil:
    cdef Space* space = heap.space
    cdef double bound = min(pool.limit, pool.available), needed = max(space.demand, space.former_demand)
    cdef double page
    if heap.number == HUGE_HEAP:
        page = min(space.former_demand / HUGE_PAGES_IN_DEMAND, size * REQUESTS_IN_REGROWN_PAGE)
        page = max(page, min(needed / HUGE_PAGES_IN_DEMAND, size / HUGE_PAGES_IN_REQUEST))
        page = min(page, (bound - needed) / HUGE_PAGES_IN_ROOM)
    else:
        page = max((bound - needed) / LARGE_PAGES_IN_ROOM, bound / MOST_PAGES_IN_POOL)
        page = min(page, max(needed / LARGE_PAGES_IN_DEMAND, <double>size), <double>HUGE_LEAST)
    page /= 1 + max(page_credit(pool, space), 0.0) / HALVING_CREDIT
    return min(in_granules(pool, max(page, size / MOST_PAGES_IN_REQUEST)), largest_page_of(pool, heap))
