from libc.stdint cimport SIZE_MAX
from libc.stdlib cimport free

from gpualloc.engine.backing.pages cimport pages_carry_out
from gpualloc.engine.backing.plan cimport Plan, plan_placement, plan_sources
from gpualloc.engine.backing.regions cimport round_up
from gpualloc.engine.policy.budget cimport budget_allows
from gpualloc.engine.runtime.platform cimport OK, OUT_OF_HOST_MEMORY, OUT_OF_MEMORY
from gpualloc.engine.state cimport LARGE_HEAP, MIB, PoolState

cdef size_t LARGE_PAGE = 8 * MIB                    # mapping costs the same for a page of any size
cdef size_t ROOM_FOR_LARGE_PAGES = 1024 * MIB       # with less, the part-used pages would matter more
cdef size_t WORTH_PASSING = 16 * MIB                # fewer idle bytes would only go back and forth between the heaps


cdef size_t page_size_of(PoolState* pool, Heap* heap) noexcept nogil:
    if heap.number == LARGE_HEAP and min(pool.limit, pool.capacity) >= ROOM_FOR_LARGE_PAGES:
        return round_up(LARGE_PAGE, pool.context.granularity)
    return pool.context.granularity


cdef int carry_out(SlowPath* slow, Lane* lane, Plan* plan, size_t most, Block** first) noexcept nogil:
    """New pages are whole ones if there is room; otherwise the last is only as large as the request needs."""
    cdef size_t page_size = page_size_of(slow.pool, plan.heap)
    cdef size_t least = plan.needed - min(plan.needed, plan.moved)
    cdef size_t fresh = min(round_up(least, page_size), plan.hole.size - plan.moved)
    if fresh > most:
        return OUT_OF_MEMORY
    cdef int status = budget_allows(slow, fresh, 0)
    if status == OUT_OF_MEMORY and slow.is_thorough and least < fresh:
        fresh = least
        status = budget_allows(slow, fresh, 0)
    status = status or pages_carry_out(slow, lane, plan, fresh, page_size, first)
    if status == OK:
        plan.heap.space.repeated_moves += plan.moved
    return status


cdef int paging_grow(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester, size_t most,
                     Block** first) noexcept nogil:
    cdef Plan plan
    if most < page_size_of(slow.pool, heap):
        return OUT_OF_MEMORY
    cdef int status = plan_placement(slow, heap, size, requester, &plan)
    first[0] = plan.run
    return carry_out(slow, lane, &plan, most, first) if status == OK and plan.run == NULL else status


cdef int paging_assemble(SlowPath* slow, Heap* heap, Lane* lane, size_t size, Requester requester,
                         Block** first) noexcept nogil:
    cdef Plan plan
    cdef int status = plan_placement(slow, heap, size, requester, &plan)
    first[0] = plan.run
    if status != OK or plan.run != NULL:
        return status
    # Moving a busy page takes an event on the lane, even if the page is the lane's own.
    cdef Requester mover = requester if slow.can_wait else Requester(NULL, False)
    cdef Heap* other = &heap.space.heaps[1 - heap.number]
    cdef size_t largest = page_size_of(slow.pool, heap)
    cdef bint is_planned = plan_sources(slow, heap, mover, SIZE_MAX, &plan)
    if is_planned and (slow.is_thorough or other.reserved > WORTH_PASSING):
        is_planned = plan_sources(slow, other, mover, largest, &plan)
    status = carry_out(slow, lane, &plan, SIZE_MAX, first) if is_planned else OUT_OF_HOST_MEMORY
    free(plan.sources)
    return status
