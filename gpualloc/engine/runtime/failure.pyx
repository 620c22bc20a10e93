cdef extern from * nogil:
    """
    static __thread void* ga_failure_storage[8];
    """
    void* failure_storage "ga_failure_storage"[8]   # Cython has no thread-local variables


cdef Failure* last_failure() noexcept nogil:
    return <Failure*>failure_storage


cdef void note_shortage(SlowPath* slow, size_t nbytes, bint can_reclaim) noexcept nogil:
    cdef Failure* failure = last_failure()
    failure.pool = slow.pool
    failure.nbytes = nbytes
    failure.can_reclaim = can_reclaim
    failure.lacks_addresses = slow.lacks_addresses
    failure.lacks_host = slow.host_is_short
    failure.spill = SPILL_OFF
    failure.is_declined = False


cdef int driver_status(int code, const char* call) noexcept nogil:
    """OK, or DRIVER_ERROR with the detail kept."""
    if code == DRIVER_OK:
        return OK
    cdef Failure* failure = last_failure()
    failure.code = code
    failure.call = call
    return DRIVER_ERROR


cdef int memory_status(int code, const char* call) noexcept nogil:
    """The same, but lack of memory is no error."""
    return OUT_OF_MEMORY if code == DRIVER_OUT_OF_MEMORY else driver_status(code, call)
