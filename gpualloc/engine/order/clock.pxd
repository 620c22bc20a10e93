# The rule of order. A freed block may be reused at once by its own stream. Before its memory goes to another stream, is
# unmapped or is released, all the work that was queued on any stream at the free has finished.
#
# A free only reads the pool's clock. When someone else wants the memory, one event is recorded over the whole context,
# which covers every stamp so far, and the clock moves on. That needs no stream's handle, so a stream may die first.
# A recorded use, and a free of memory that the host touches, also get an event on their own stream where they can:
# those come back even while another stream runs a kernel that never ends.


cdef inline uint64_t lane_stamp(PoolState* pool, Lane* lane) noexcept nogil:
    lane.stamped = pool.order.clock
    return lane.stamped
