# Which lanes are awake. A miss polls only those, and only those have a cache, so that a stream with nothing pending
# costs no time and little memory, however many there are.

from gpualloc.engine.state cimport Cache, Lane, PoolState, SlowPath, Space

cdef Lane* lane_open(Space* space, PoolState* pool, void* stream) noexcept nogil    # NULL without host memory
cdef void lane_wake(Lane* lane) noexcept nogil
cdef bint lane_equip(Lane* lane) noexcept nogil     # wakes it and gives it a cache; False without host memory
cdef Cache* lane_equip_for(Lane* lane, Space* space) noexcept nogil     # the same for any space; or NULL
cdef void lane_unequip(Lane* lane) noexcept nogil   # its caches must be empty
cdef void lane_attach(Lane* lane, int change) noexcept nogil
cdef void lanes_put_to_sleep(PoolState* pool, Lane* spared) noexcept nogil      # right after they have been settled
cdef void lanes_destroy(SlowPath* slow) noexcept nogil


cdef inline bint lane_defers_events(Lane* lane) noexcept nogil:
    """Memory that the host touches is reused only once finished, which an event recorded at the free shows soonest."""
    return lane.attached > 0 and lane.space.reuses_in_order
