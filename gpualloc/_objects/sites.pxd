# Which line of the user's program allocated a block, and through which calls.

cdef const char* find_site() noexcept nogil     # takes the GIL; NULL on a thread that Python does not know
cdef int report_leaks_at_exit() except -1
