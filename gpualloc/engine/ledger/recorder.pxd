# Writes a pool's allocations and frees to a file, in RMM's log format. The pool's lock guards a recorder.
# A row is formatted by hand: snprintf alone would cost more than the rest of an allocation.

cdef enum Action:
    ACTION_ALLOCATE
    ACTION_FREE
    ACTION_FAILURE

cdef enum:
    LONGEST_CELLS = 49152

cdef struct Site:                   # lies just before the text that a block's `site` points to
    size_t number                   # of its stack; they count up from 0
    const char* cells               # "Site,Stack,Frames", ready for a row
    size_t length                   # at most LONGEST_CELLS
    size_t length_without_frames
    void* stack                     # the tuple of its frames, for those who hold the GIL

cdef struct Recorder

# Takes over `descriptor` and writes the header; NULL if the host is out of memory. Given a context and the pool's
# count of its reserved bytes, it also notes what else the card holds. Call it, and `recorder_close`, without the GIL.
cdef Recorder* recorder_open(int descriptor, bint with_sites, const Context* context,
                             const size_t* reserved_bytes) noexcept nogil
# `site` may be NULL. A failure is flushed at once, as the process may be about to die of it.
# Returns `recorder_is_behind`.
cdef bint recorder_write(Recorder* recorder, Action action, uintptr_t address, size_t nbytes, void* stream,
                         const char* site) noexcept nogil
# Flushes, closes and frees. Returns the errno of the first write that failed, or 0.
cdef int recorder_close(Recorder* recorder) noexcept nogil
