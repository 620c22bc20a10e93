# What a pool holds. Each pool_ call takes the lock itself, and gives FORKED in a forked child.

cdef enum Use:
    USE_LIVE
    USE_IDLE
    USE_PENDING
    USE_GRAPH
    USE_NONE                        # addresses with no memory of their own

cdef struct Usage:
    Counters counters
    size_t idle_bytes
    size_t pending_bytes
    size_t graph_bytes
    size_t host_reserved_bytes
    size_t limit
    size_t spill
    size_t spilled_bytes
    size_t device_free_bytes        # these two only from `pool_shortage`
    size_t device_total_bytes

cdef struct Pressure:               # what a failed request is up against
    size_t own_bytes                # that callers hold in its pool
    size_t rival_bytes              # and in the others on the same memory
    size_t ceiling
    size_t asleep_bytes             # in all those pools: still held, but out of the way

cdef struct BlockRecord:
    uintptr_t address
    size_t size
    size_t requested
    void* stream
    const char* site
    const char* tag
    Use use
    bint starts_segment
    uint64_t space_key              # of the graphs that hold a free range

cdef int pool_counters(PoolState* pool, Counters* counters) noexcept nogil      # no driver call
cdef Pressure pool_pressure(PoolState* pool) noexcept nogil
cdef int pool_reset_peaks(PoolState* pool) noexcept nogil
cdef int pool_usage(PoolState* pool, Space* only, Usage* usage) noexcept nogil     # of all spaces if that is NULL
cdef int pool_shortage(PoolState* pool, Usage* usage, BlockRecord* largest, size_t count) noexcept nogil
cdef int pool_records(PoolState* pool, BlockRecord** records, size_t* count) noexcept nogil     # free() the records


cdef inline bint has_eased(Pressure before, Pressure now) noexcept nogil:
    return (now.own_bytes < before.own_bytes or now.rival_bytes < before.rival_bytes or now.ceiling > before.ceiling
            or now.asleep_bytes > before.asleep_bytes)
