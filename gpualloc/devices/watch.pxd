# Which captures are under way. A fence over a whole context breaks them, and the driver cannot be asked about them.
#
# Whoever sees a capture coming says so first: the interposer, the simulated device, or a library's hook. A pool records
# its events between `watch_enter` and `watch_leave`, and no such capture can begin in between.

from libc.stdint cimport uint64_t

from gpualloc._driver cimport Context

ctypedef void (*Listener)(uint64_t context_id, void* stream) noexcept nogil

# Anywhere but under a pool's lock. If nobody may come to say that the capture has ended, `stream_lasts` lets the
# stream be asked instead.
cdef void watch_capture_begins(uint64_t context_id, void* stream, bint stream_lasts) noexcept nogil
cdef void watch_capture_ended(uint64_t context_id, void* stream) noexcept nogil
cdef void watch_stream_ends(uint64_t context_id, void* stream) noexcept nogil      # while it still exists

cdef void watch_listen(Listener before_capture, Listener before_stream_ends) noexcept nogil
cdef bint watch_enter(const Context* context) noexcept nogil        # False, and nothing to leave, during a capture
# For an event on one stream, which is at risk only if another thread may join that stream to its capture meanwhile.
cdef bint watch_enter_for(const Context* context, void* stream) noexcept nogil
cdef void watch_leave() noexcept nogil
cdef bint watch_may_clear(const Context* context) noexcept nogil    # there are captures, and none is this thread's
