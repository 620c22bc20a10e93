# gpualloc's cimport interface: a stable ABI that needs no CUDA header, no include path and no C++.

from libc.stdint cimport uint64_t

cdef extern from *:
    """
    #ifndef GPUALLOC_H
    typedef struct ga_pool ga_pool;
    typedef struct ga_stack ga_stack;
    #endif
    """
    ctypedef struct ga_pool
    ctypedef struct ga_stack

ctypedef struct ga_block:
    void* ptr
    size_t nbytes
    uint64_t token          # the pool's own

cdef enum:
    GA_OK = 0
    GA_OUT_OF_MEMORY = 1
    GA_INVALID_ARGUMENT = 2     # a block that is not live in this pool, or a stream that is not attached
    GA_INVALID_STREAM = 3
    GA_DRIVER_ERROR = 4
    GA_CONTEXT_LOST = 5
    GA_FORKED = 6
    GA_OUT_OF_HOST_MEMORY = 7
    GA_CORRUPTED = 8            # debug mode found an overrun or a write after free


# Neither class may gain a field or a cdef method: compiled consumers depend on this layout.
cdef class Pool:
    cdef ga_pool* handle
    cdef object _state
    cdef object __weakref__


cdef class Stack:
    cdef ga_stack* handle
    cdef object _state
    cdef object __weakref__


# Each returns a status. The caller keeps the Pool or Stack alive. A stream is a CUstream; NULL is the legacy stream.
# Freeing zeroes the block, and freeing a zeroed block does nothing.
cdef int ga_pool_allocate(ga_pool* pool, size_t nbytes, void* stream, ga_block* out) noexcept nogil
cdef int ga_pool_free(ga_pool* pool, ga_block* block) noexcept nogil
cdef int ga_pool_record_stream(ga_pool* pool, ga_block* block, void* stream) noexcept nogil

# Promises that the stream lives until it is detached, which spares each allocation a driver call. Counted.
cdef int ga_pool_attach_stream(ga_pool* pool, void* stream) noexcept nogil
cdef int ga_pool_detach_stream(ga_pool* pool, void* stream) noexcept nogil

cdef int ga_stack_allocate(ga_stack* stack, size_t nbytes, void* stream, ga_block* out) noexcept nogil
cdef int ga_stack_free(ga_stack* stack, ga_block* block) noexcept nogil

# Raises the error that matches a status this thread has just received.
cdef int ga_check(int status) except -1

# After GA_OUT_OF_MEMORY: runs the collector, then the pool's callback. 1 if the allocation is worth trying again.
cdef int ga_pool_reclaim(Pool pool, size_t nbytes) except -1
