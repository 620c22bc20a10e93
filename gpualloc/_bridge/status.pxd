from gpualloc.engine.api cimport BlockRecord, Usage

cdef object stats_of(Usage* usage)
cdef object info_of(BlockRecord* record)
cdef int raise_status(int status) except -1


cdef inline int check_status(int status) except -1:
    return 0 if status == 0 else raise_status(status)
