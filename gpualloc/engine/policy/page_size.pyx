# How large new pages are. The driver charges by the page, about 70 us to make one of any size and as much to move or
# release it, so speed wants them large. A live block pins the pages that it partly covers, so memory wants them small.

# A page is at most this part of the room that the pool has never needed, so pages shrink as a limit or the end of the
# card comes near. docs/guarantees.md promises these sizes.
cdef double PAGES_IN_ROOM = 1024
cdef double HUGE_PAGES_IN_ROOM = 128
# With no room left, a page is this part of the limit or the card, or this size if that is less. Smaller ones would add
# more to the time of filling the card than they could save of it.
cdef double MOST_PAGES_IN_POOL = 1600
cdef double CROWDED_PAGE = 24 * MIB
# Of one request. A request for half the card has twice as many, because more can fit beside it.
cdef double PAGES_IN_WHOLE_CARD = 48

cdef double PAGES_IN_DEMAND = 8             # a pool that is still tiny grows in small steps
cdef double HUGE_PAGES_IN_DEMAND = 128
cdef double HOST_PAGES_IN_DEMAND = 256      # the host charges by the byte, so large pages would save little time
cdef double HUGE_PAGES_IN_REQUEST = 16
cdef double REQUESTS_IN_REGROWN_PAGE = 4    # up to the demand before a trim: many programs trim at every step
cdef double REGROWN_PAGES_IN_LIVE = 32      # but what comes first may be a new model, which stays

# A pool that serves many requests for each page that it maps can afford small pages. Credit is counted in pages.
cdef double ALLOCATIONS_PER_PAGE = 35       # so they cost a pair 2 us at most, about what the driver's own pool takes
cdef double HALVING_CREDIT = 60             # pages are half as large with this much, and a third with twice as much
cdef double MOST_CREDIT = 1024              # either way, so that a program that changes its ways is soon followed
cdef double MOST_DEBT = 200                 # beyond it, the small pages that it made earlier are replaced,
cdef double ROOMY_SHARE = 0.75              # unless it needs more than this of the limit or the card

# Where trims recur, the pages are made anew after each, and have no time to be pinned by survivors. The next trim is
# expected for a few times as long as the last took to come.
cdef double ALLOCATIONS_PER_TRIMMED_PAGE = 2000
cdef double TRIM_INTERVALS_AWAITED = 3
cdef size_t LEAST_TRIM = 32 * MIB           # a lesser one ends no step: libraries often trim twice running

# Small blocks may share large pages, which spares passing pages between heaps at every step. That lasts until they have
# pinned this much: then their heap turns away blocks up to 8 times as large, and again if the waste goes on rising.
cdef size_t WASTED_PAGES = 12               # of the largest size
cdef size_t WASTE_IN_HEAP = 16              # or this part of the heap, if that is more
cdef size_t BLOCK_STEP = 8
cdef size_t LEAVING_PER_WASTED_BYTE = 4


cdef inline double page_credit(PoolState* pool, Space* space) noexcept nogil:
    cdef double earned = (pool.counters.allocations - space.credited_allocations) / ALLOCATIONS_PER_PAGE
    return min(space.page_credit + earned, MOST_CREDIT)


cdef void page_credit_spend(PoolState* pool, Space* space, size_t pages) noexcept nogil:
    space.page_credit = max(page_credit(pool, space) - pages, -MOST_CREDIT)
    space.credited_allocations = pool.counters.allocations


cdef inline double credit_to_use(PoolState* pool, Space* space) noexcept nogil:
    cdef bint expects_trim = pool.counters.allocations - space.trimmed_at < TRIM_INTERVALS_AWAITED * space.trim_interval
    cdef double credit = max(page_credit(pool, space), 0.0)
    return min(credit, space.trim_interval / ALLOCATIONS_PER_TRIMMED_PAGE) if expects_trim else credit


cdef inline size_t expected_demand(Space* space) noexcept nogil:
    return max(space.demand, space.former_demand)


cdef void page_refusal_note(PoolState* pool) noexcept nogil:
    """While the demand still counts the request that failed. A search for the largest batch trims, and tries a little
    less: only small pages let that use all the room.

    Until a trim the pages stay as they are, or one hopeless request would slow a job for good.
    """
    pool.space.refused_demand = max(pool.space.refused_demand, min(pool.space.demand, pool.limit, pool.available))


cdef void page_trim_note(PoolState* pool, size_t released) noexcept nogil:
    """Before the demand is reset."""
    cdef Space* space = &pool.space
    if released >= LEAST_TRIM:
        space.former_demand //= 2
        space.trim_interval = pool.counters.allocations - space.trimmed_at
        space.trimmed_at = pool.counters.allocations
    space.former_demand, space.refused_demand = max(expected_demand(space), space.refused_demand), 0


cdef size_t in_granules(PoolState* pool, double size) noexcept nogil:
    return max(<size_t>size // pool.context.granularity, 1) * pool.context.granularity


cdef size_t largest_page_of(PoolState* pool, Heap* heap) noexcept nogil:
    """That it may make, or take from another."""
    cdef double[4] largest = [0, 8 * MIB, HUGE_LEAST, 512 * MIB]
    cdef double in_room = HUGE_PAGES_IN_ROOM if heap.number == HUGE_HEAP else PAGES_IN_ROOM
    cdef double bound = min(pool.limit, pool.capacity)
    return in_granules(pool, min(largest[heap.number], bound / in_room))


cdef size_t page_size_for(PoolState* pool, Heap* heap, size_t size) noexcept nogil:
    """For a request of `size`."""
    cdef Space* space = heap.space
    cdef double bound = max(min(pool.limit, pool.available), 1), needed = expected_demand(space)
    cdef double room = max(bound - needed, 0.0), page, regrown
    if pool.kind == PINNED_MEMORY:
        page = min(needed / HOST_PAGES_IN_DEMAND, <double>HUGE_LEAST)      # larger ones would start a second ring
    elif heap.number == HUGE_HEAP:
        regrown = min(space.former_demand / HUGE_PAGES_IN_DEMAND, size * REQUESTS_IN_REGROWN_PAGE)
        regrown = min(regrown, (live_on_card(pool) + size) / REGROWN_PAGES_IN_LIVE)
        # New demand may be on its way to fill the card, so its pages shrink sooner, with the square of the room.
        page = min(min(needed, room * room / bound) / HUGE_PAGES_IN_DEMAND, size / HUGE_PAGES_IN_REQUEST)
        page = min(max(page, regrown), room / HUGE_PAGES_IN_ROOM)
    else:
        page = max(room / PAGES_IN_ROOM, min(bound / MOST_PAGES_IN_POOL, CROWDED_PAGE))
        page = min(page, max(needed / PAGES_IN_DEMAND, <double>size), <double>largest_page_of(pool, heap))
    page /= 1 + credit_to_use(pool, space) / HALVING_CREDIT
    page = max(page, size / PAGES_IN_WHOLE_CARD * min(size / bound, 1.0))
    return min(in_granules(pool, page), largest_page_of(pool, heap))


cdef size_t page_size_outgrown(PoolState* pool, Heap* heap, size_t size) noexcept nogil:
    """Pages up to this size are better replaced than moved: 0 unless the pool moves far more than it can afford."""
    cdef Space* space = heap.space
    cdef bint is_dear = space.repeated_moves > 0 and page_credit(pool, space) < -MOST_DEBT
    cdef bint has_room = expected_demand(space) < ROOMY_SHARE * min(pool.limit, pool.available)
    return page_size_for(pool, heap, size) // 2 if is_dear and has_room and pool.kind != PINNED_MEMORY else 0


cdef inline bint is_turned_away(Block* block) noexcept nogil:
    return block.state == LIVE and block.size < block.heap.least_block


cdef bint would_waste_less(Heap* heap, size_t least_block, size_t waste) noexcept nogil:
    """Not if the waste lies beside blocks that the heap has turned away already. Nor if it would lose so many that
    they waste more as they die out, leaving gaps that nothing may fill."""
    cdef Region* region = heap.regions
    cdef Block* block
    cdef size_t stays_wasted = 0, leaving = 0
    while region != NULL:
        block = region.edge.after
        while block.state != EDGE:
            if block.state == FREE and (is_turned_away(block.before) or is_turned_away(block.after)):
                stays_wasted += block.size
            elif block.state == LIVE and heap.least_block <= block.size < least_block:
                leaving += block.size
            block = block.after
        region = region.next
    return stays_wasted <= waste // 2 and leaving <= LEAVING_PER_WASTED_BYTE * waste


cdef void page_waste_note(PoolState* pool, Heap* heap, size_t used) noexcept nogil:
    """For a heap that must grow although a request uses all its idle pages: `used` bytes of its free ones."""
    cdef Heap* huge = &heap.space.heaps[<int>HUGE_HEAP]
    cdef size_t free_bytes = heap.ready.bytes + heap.pending.bytes
    cdef Lane* lane = pool.space.lanes
    cdef Cache* cache
    while lane != NULL:
        cache = cache_of(lane, heap.space)
        free_bytes += cache.indexes[heap.number].bytes if cache != NULL else 0
        lane = lane.next
    cdef size_t tolerated = max(heap.tolerated_waste, heap.reserved // WASTE_IN_HEAP,
                                WASTED_PAGES * largest_page_of(pool, heap))
    if heap.number < LARGE_HEAP or free_bytes <= used + tolerated:
        return
    heap.tolerated_waste = (free_bytes - used) // 2 * 3
    cdef size_t least_block = min(heap.least_block * BLOCK_STEP, <size_t>1 << SIZE_BITS)
    if would_waste_less(heap, least_block, free_bytes - used):
        heap.least_block = least_block
        huge.least_block = max(huge.least_block, least_block)


cdef void page_waste_forget(Heap* heap) noexcept nogil:
    """It takes every block that it did at first."""
    heap.least_block = HUGE_LEAST if heap.number == HUGE_HEAP else SMALL_LIMIT
    heap.tolerated_waste = 0
