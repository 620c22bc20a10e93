# Writes text to a file on a thread of its own, so that a slow reader holds up nobody who has a lock or the GIL.
# The thread lives only while there is something to write. One caller at a time may use a writer.

cdef struct Writer

cdef Writer* writer_open(int descriptor) noexcept nogil     # takes over the descriptor, unless it gives NULL
cdef void writer_send(Writer* writer, const char* text, size_t length) noexcept nogil   # copies, and never waits
# Gives what was sent a tenth of a second to reach the file. After that has once run out, it does not wait again
# until the file has caught up.
cdef void writer_wait_briefly(Writer* writer) noexcept nogil
cdef size_t writer_backlog(Writer* writer) noexcept nogil   # the bytes sent and not yet written
# Waits however long it takes, closes and frees. Returns the errno of the first failure, or 0.
cdef int writer_close(Writer* writer) noexcept nogil
