cdef int raise_status(int status) except -1


cdef inline int check_status(int status) except -1:
    return 0 if status == 0 else raise_status(status)
