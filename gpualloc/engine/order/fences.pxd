# Lists of fences, and the events that tell when they have finished.


cdef inline uint64_t lane_stamp(Lane* lane) noexcept nogil:
    lane.stamped = lane.clock
    return lane.clock
