# Writes a pool's allocations and frees to a file, in RMM's log format. The pool's lock guards a recorder.

from libc.stdint cimport uintptr_t

cdef enum Action:
    ACTION_ALLOCATE
    ACTION_FREE
    ACTION_FAILURE

cdef struct Recorder

# Takes over `descriptor` and writes the header. NULL if the host is out of memory.
cdef Recorder* recorder_open(int descriptor, bint with_sites) noexcept nogil
# `site` may be NULL. A failure is flushed at once, as the process may be about to die of it.
cdef void recorder_write(Recorder* recorder, Action action, uintptr_t address, size_t nbytes, void* stream,
                         const char* site) noexcept nogil
# Flushes, closes and frees. Returns the errno of the first write that failed, or 0.
cdef int recorder_close(Recorder* recorder) noexcept nogil
