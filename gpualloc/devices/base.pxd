# What the CUDA and the simulated device have in common.

from gpualloc._driver cimport Context, Scope


cdef class BaseDevice:
    cdef Context context            # retained for as long as this object lives
    cdef object __weakref__
    cdef unsigned forks             # how many forks lay behind the process that made it

    cdef void bind(self, const Context* context) noexcept
    cdef bint may_call(self) noexcept                           # False at exit and in a forked child
    cdef bint try_enter(self, Scope* scope) noexcept            # False then, and if the context has been destroyed
    cdef object entered(self)       # a context manager, inside which the table may be called. Raises in those cases
    cdef int check_wait(self, int code, str call) except -1     # raises what a wait for this device brought to light
    cdef int wait_for(self, void* stream) except -1
    # Before a pool of `owner` grants this device access. Raises ValueError if it could never use that memory.
    cpdef _reach(self, BaseDevice owner, bint whole_allocations)


cdef class NativeStream:            # destroys the handle when the last holder lets go
    cdef BaseDevice device
    cdef void* handle
    cdef bint borrowed              # someone else's handle, which is left alone


cdef class Stream:
    cdef readonly BaseDevice device
    cdef NativeStream native        # None once closed; pools and buffers hold this, so closing never kills their handle
    cdef object __weakref__

    cdef NativeStream open_native(self)                 # raises ValueError once closed


cdef int check_driver(int code, str call) except -1 nogil       # raises DriverError unless `code` is DRIVER_OK
cdef void* create_stream(BaseDevice device, bint blocking) except NULL
cdef Stream new_stream(type stream_type, BaseDevice device, void* handle, bint borrowed)
cdef void* parse_handle(object stream) except? NULL     # of an integer or a __cuda_stream__ object
cdef int check_plausible(const Context* context, void* handle) except -1
cdef void* checked_handle(BaseDevice device, object stream) except? NULL    # both of those, and it is this device's
cdef BaseDevice innermost_device()                      # of this thread's `with` blocks, or None
cdef unsigned fork_count() noexcept nogil
