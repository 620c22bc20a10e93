from gpualloc.engine.api cimport PoolState, Usage

cdef object stats_of(Usage* usage)
cdef list read_segments(PoolState* pool)    # a list of BlockInfo for each segment
cdef list tags_of(PoolState* pool)          # the address of each one's Space
cdef int raise_status(int status) except -1 with gil


cdef inline int check_status(int status) except -1 nogil:
    return 0 if status == 0 else raise_status(status)
