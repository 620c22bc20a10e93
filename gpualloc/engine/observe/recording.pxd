# Tying a recorder to a pool. Each pool_ call takes the lock itself.

cdef bint pool_start_recording(PoolState* pool, Recorder* recorder, bint with_sites) noexcept nogil
cdef Recorder* pool_stop_recording(PoolState* pool) noexcept nogil
