# From a stream to its lane: finding, opening, polling and retiring lanes.

from libc.stdint cimport uint64_t, uintptr_t

from gpualloc._driver cimport DRIVER_OK, LEGACY_STREAM, NOT_CAPTURING, CaptureStatus, Context
from gpualloc.engine.state cimport LANE_BUCKETS, Lane, PoolState, SlowPath




cdef Lane* lane_open(PoolState* pool, void* stream) noexcept nogil
cdef Lane* lane_lookup(PoolState* pool, void* stream) noexcept nogil    # for a stream that is not capturing
cdef int lane_resolve(SlowPath* slow, void* stream, uint64_t arena_key, Lane** found) noexcept nogil
cdef Lane* lane_attached_to(PoolState* pool, void* stream) noexcept nogil
cdef Lane* lane_before_capture(PoolState* pool, void* stream) noexcept nogil
cdef void lane_attach(Lane* lane, int change) noexcept nogil
cdef Lane* lane_seal(SlowPath* slow, Lane* lane, uint64_t* sequence) noexcept nogil

cdef void lanes_poll(SlowPath* slow, Lane* spared) noexcept nogil
cdef void lanes_gather(SlowPath* slow, Lane* spared) noexcept nogil
cdef int lanes_await(SlowPath* slow) noexcept nogil
cdef bint lanes_are_capturing(SlowPath* slow) noexcept nogil      # of those whose streams are known to be alive
cdef void lanes_destroy(SlowPath* slow) noexcept nogil


cdef inline bint is_legacy(void* stream) noexcept nogil:
    return <uintptr_t>stream <= LEGACY_STREAM


cdef inline Lane** bucket_of(PoolState* pool, void* stream) noexcept nogil:
    return &pool.buckets[(<uint64_t><uintptr_t>stream * 0x9E3779B97F4A7C15ULL >> 40) % LANE_BUCKETS]


cdef inline bint may_be_capturing(PoolState* pool, void* stream) noexcept nogil:
    """The one driver call of a hit, and none for the legacy stream, which cannot capture. Needs no lock."""
    cdef Context* context = &pool.context
    cdef CaptureStatus capture
    if is_legacy(stream):
        return False
    return context.driver.stream_capture_status(context, stream, &capture) != DRIVER_OK or capture != NOT_CAPTURING


cdef inline Lane* lane_find(PoolState* pool, void* stream) noexcept nogil:
    return pool.legacy if is_legacy(stream) else lane_lookup(pool, stream)
