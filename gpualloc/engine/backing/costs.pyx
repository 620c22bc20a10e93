# What a page is worth in time and in memory, and from that: how large pages are, which blocks share them, and how much
# slack a pool gets. docs/pages.md explains the model.

# The driver takes about 60 us to make or move a page of any size. Sparing it one page is worth one part in so many of
# the live bytes, and at most one part in so many of the limit or the card, where idle bytes may cost a failure.
cdef double PAGE_PRICES_IN_LIVE = 700
cdef double PAGE_PRICES_IN_BOUND = 2048
# The pages of a program's first long blocks are moved for as long as it runs, so on the card they are priced as if it
# had grown already. New pages end where such a block does, so this leaves nothing idle at first.
cdef double LEAST_PRICE = 2 * MIB
# Short blocks, and a large model's activations, come in crowds that fill a page together. The large heap's blocks do so
# only while they pile up, which leaves at most this share of the live bytes idle. More shows that they die one by one,
# as conversations' caches do.
cdef double CROWDS_PAGE_IN_PRICES = 8
cdef double IDLE_IN_A_PILE = 0.03
# A pool that regrows is priced at most so many times ahead of its live bytes, in case the program has shrunk for good.
cdef size_t FORESIGHT = 6

# The largest pages, and the fewest that the limit or the card is divided into. docs/guarantees.md promises these.
cdef size_t LARGE_PAGE = 64 * MIB
cdef size_t LARGE_PAGES_IN_BOUND = 1024     # programs have up to hundreds of gaps between such blocks,
cdef size_t HUGE_PAGE = 512 * MIB
cdef size_t HUGE_PAGES_IN_BOUND = 400       # and tens between these

# Moves earn slack, as a share of the demand: all of it once they have cost some 60 ms.
cdef double MOVES_FOR_ALL_SLACK = 1000
cdef double SLACK_ON_CARD = 0.125           # which other programs may want
cdef double SLACK_UNDER_LIMIT = 1           # the user has set that memory aside
cdef double SLACK_ON_HOST = 0.5             # at once, since the host charges by the byte: a move costs milliseconds
cdef size_t TINY_HEAP = 16 * MIB            # not worth a driver call to save


cdef inline size_t bound_of(PoolState* pool) noexcept nogil:
    return min(pool.budget.limit, pool.budget.available)


cdef inline size_t in_granules(PoolState* pool, size_t size) noexcept nogil:
    return max(size - size % pool.context.granularity, pool.context.granularity)


cdef size_t largest_page_of(PoolState* pool, int heap_number) noexcept nogil:
    """That the heap may make, or take from another."""
    cdef size_t bound = most_possible(pool)
    if heap_number == HUGE_HEAP:
        return in_granules(pool, min(bound // HUGE_PAGES_IN_BOUND, HUGE_PAGE))
    return in_granules(pool, min(bound // LARGE_PAGES_IN_BOUND, LARGE_PAGE) if heap_number != SMALL_HEAP else 0)


cdef size_t page_size_for(PoolState* pool, int heap_number, size_t size) noexcept nogil:
    """A block on pages of p bytes costs `size / p` pages' price, and leaves about p bytes idle at its ends. The sum is
    least where p is the square root of `price * size`."""
    cdef size_t live = live_on_card(pool) + size, idle = surplus(pool.counters.reserved_bytes, live_on_card(pool))
    cdef bint is_in_crowd = heap_number != LARGE_HEAP or idle < IDLE_IN_A_PILE * live
    live = max(live, min(pool.paging.regrowth, FORESIGHT * live))
    cdef double most = bound_of(pool) / PAGE_PRICES_IN_BOUND, price = min(live / PAGE_PRICES_IN_LIVE, most)
    cdef double least = min(LEAST_PRICE, most) if pool.kind == DEVICE_MEMORY else 0
    cdef double page = max(sqrt(max(price, least) * size), CROWDS_PAGE_IN_PRICES * price if is_in_crowd else 0)
    return min(in_granules(pool, <size_t>page + pool.context.granularity // 2), largest_page_of(pool, heap_number))


cdef Heap* heap_to_grow(PoolState* pool, Heap* heap, size_t size) noexcept nogil:
    """The huge heap only if it halves the pages, as idle memory in two heaps serves fewer requests than in one."""
    cdef size_t least = max(2 * largest_page_of(pool, LARGE_HEAP), LARGE_PAGE)
    if heap.number == LARGE_HEAP and may_be_huge(pool, size) and page_size_for(pool, HUGE_HEAP, size) > least:
        return &heap.space.heaps[<int>HUGE_HEAP]
    return heap


cdef void heaps_divide(PoolState* pool) noexcept nogil:
    """For a new pool, or a new limit. A block that is far shorter than a page keeps to the medium heap, where the
    rest of its page is filled by its like."""
    cdef bint is_paged = pool.backing.has_pages
    cdef size_t half_page = largest_page_of(pool, LARGE_HEAP) // 2 if is_paged else 0
    pool.paging.least_large = max(min(half_page, LARGE_PAGE // 4), <size_t>SMALL_LIMIT)
    pool.paging.least_huge = LARGE_PAGE if is_paged else SIZE_MAX


cdef size_t slack_for(PoolState* pool, Heap* heap) noexcept nogil:
    """The bytes by which `heap` may grow rather than move a page."""
    cdef Paging* paging = &pool.paging
    cdef double share = paging.slack
    if share < 0 and pool.kind == PINNED_MEMORY and pool.backing.has_pages:
        share = SLACK_ON_HOST
    elif share < 0:
        share = SLACK_UNDER_LIMIT if pool.budget.limit < pool.budget.available else SLACK_ON_CARD
        share *= min(paging.moves / MOVES_FOR_ALL_SLACK, 1.0) ** 2     # the first are any program's warm-up
    cdef size_t reserved = pool.counters.reserved_bytes
    cdef size_t slack = <size_t>min(share * paging.demand, <double>pool.budget.capacity)
    cdef size_t room = surplus(paging.demand + slack, reserved)
    if heap.number == SMALL_HEAP:
        room = max(room, surplus(TINY_HEAP, heap.reserved))
    return min(room, surplus(pool.budget.limit, reserved), budget_short_of_end(pool))


cdef inline void demand_note(PoolState* pool, size_t size) noexcept nogil:
    pool.paging.demand = max(pool.paging.demand, live_on_card(pool) + size)


cdef void demand_refuse(PoolState* pool, size_t size, int status) noexcept nogil:
    """A request has failed. If its bytes did fit, the idle parts of pages stood in its way, and the program is likely
    to try again. So the huge heap is closed: later requests get smaller pages in exchange for its idle ones."""
    if status == OUT_OF_MEMORY and live_on_card(pool) + size <= bound_of(pool):
        pool.paging.least_huge = SIZE_MAX
    pool.paging.demand = min(pool.paging.demand, max(live_on_card(pool), pool.counters.reserved_bytes))


cdef void demand_reset(PoolState* pool, size_t demand) noexcept nogil:
    """After memory has been given back. What was given up twice running will be wanted again, as in a loop that trims
    at every step, so pages are priced for that early. A pool that has nothing left starts afresh."""
    cdef Paging* paging = &pool.paging
    cdef size_t given_up = surplus(paging.demand, demand)
    paging.regrowth, paging.given_up = min(given_up, paging.given_up), given_up
    paging.demand, paging.moves = demand, 0
    if pool.counters.reserved_bytes == 0:
        paging.regrowth = paging.given_up = 0
        heaps_divide(pool)
