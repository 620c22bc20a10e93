# The one loop that meets a lack of memory by reclaiming some and trying again.

from libc.stdint cimport uint64_t

from gpualloc.engine.api cimport OUT_OF_MEMORY, BlockHandle, PoolState, StackState, last_failure, pool_allocate
from gpualloc.engine.api cimport pool_allocate_in_space, stack_allocate

cdef struct Request:
    PoolState* pool
    StackState* stack               # NULL unless the block is to come from a stack
    uint64_t graph_space            # 0 unless it is to come from memory that several graphs share
    size_t nbytes
    void* stream
    BlockHandle* out
    int retries                     # counted up by `retry`

ctypedef int (*Reclaim)(object owner, size_t nbytes) except -1      # 1 if it made room


cdef inline int attempt(Request* request) noexcept nogil:
    if request.stack != NULL:
        return stack_allocate(request.stack, request.nbytes, request.stream, request.out)
    if request.graph_space != 0:
        return pool_allocate_in_space(request.pool, request.nbytes, request.stream, request.graph_space, request.out)
    return pool_allocate(request.pool, request.nbytes, request.stream, request.out)


cdef inline int retry(Request* request, int status, Reclaim reclaim, owner) except -1:
    """Takes the status of the first attempt, and returns that of the last."""
    cdef bint made_room = True
    while status == OUT_OF_MEMORY and made_room and last_failure().can_reclaim:
        made_room = reclaim(owner, request.nbytes)
        # Even if no room was made here, some may have been where no pool can see it.
        if not last_failure().is_declined:
            request.retries += 1
            with nogil:
                status = attempt(request)
    return status
