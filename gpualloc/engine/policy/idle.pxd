# Idle memory that goes back to the driver without a trim: when it has long been idle, or fills the end of the card.

cdef struct Sample:
    size_t peak_live_bytes          # since the sample before
    size_t live_bytes

# For a thread that watches the pool. Each takes the lock itself, and neither waits for the device.
cdef int pool_sample(PoolState* pool, Sample* sample) noexcept nogil
# `needed` is the most that has lately been live. A pool that is not in use keeps no idle page at all.
cdef int pool_release_unneeded(PoolState* pool, size_t needed, bint is_in_use) noexcept nogil
