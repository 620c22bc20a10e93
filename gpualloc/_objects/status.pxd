# The engine's statuses and records, as Python errors and values.

from gpualloc.engine.api cimport PoolState

cdef int raise_status(int status) except -1
cdef object read_stats(PoolState* pool)
cdef list read_segments(PoolState* pool)


cdef inline int check_status(int status) except -1:
    return 0 if status == 0 else raise_status(status)
