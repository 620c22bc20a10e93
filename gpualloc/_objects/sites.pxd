# Which line of the user's program allocated a block, and through which calls.

cdef const char* find_site() noexcept nogil     # takes the GIL; NULL on a thread that Python does not know
cdef tuple stack_of(const char* site)           # see _base/stacks.py; empty for NULL
cdef int report_leaks_at_exit() except -1
