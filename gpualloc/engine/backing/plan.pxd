# Where a request that fits no free range gets its pages, and which idle pages move there.
# Planning may reserve addresses, but maps and moves nothing.

from gpualloc.engine.heap.granules cimport Page
from gpualloc.engine.heap.runs cimport Requester
from gpualloc.engine.state cimport Block, Heap, SlowPath

cdef struct Source:                 # an idle page
    Page page
    Block* first                    # the free range that has its first byte

cdef struct Plan:
    Heap* heap
    Block* hole                     # NULL: the request fits a run that was found on the way, and nothing is mapped
    bint at_top                     # which end of the hole is mapped
    size_t needed                   # the bytes that must be mapped there; more may be, as far as the hole reaches
    size_t margin                   # by which the hole must be longer than that
    size_t below                    # free bytes just beneath the hole that the request uses too
    size_t above                    # and just over it
    Block* run                      # if there is no hole
    Source* sources                 # the caller frees them
    size_t source_count
    size_t source_capacity
    size_t moved                    # the bytes of the sources

cdef int plan_placement(SlowPath* slow, Heap* heap, size_t size, Requester requester, size_t margin,
                        Plan* plan) noexcept nogil
# Adds idle pages of `heap` that are no larger than `largest`, until there are enough. False without host memory.
cdef bint plan_sources(SlowPath* slow, Heap* heap, Requester requester, size_t largest, Plan* plan) noexcept nogil
# Fills the narrowest hole within a ring: with up to `room` new bytes, and idle pages from its end. False as above.
# If the top page is idle but too large for the hole, `run` is the range that has it.
cdef bint plan_mending(SlowPath* slow, Heap* heap, size_t room, Plan* plan) noexcept nogil


cdef inline size_t plan_fresh_bytes(Plan* plan) noexcept nogil:
    """What the sources leave for new pages to fill."""
    return plan.needed - min(plan.needed, plan.moved)
