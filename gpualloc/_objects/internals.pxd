# What a Pool and a Stack keep behind their opaque field, and how each is made and ended.

cimport cython

from gpualloc._objects.buffer cimport Buffer, Internals


@cython.final
cdef class PoolInternals(Internals):
    cdef object on_out_of_memory
    cdef set reclaiming_threads

    cdef int set_budget(self, size_t* setting, str name, value, size_t absent) except -1


@cython.final
cdef class StackInternals(Internals):
    cdef Internals pool_internals
    cdef object holder              # what keeps a caller's region alive
    cdef object frames              # thread-local
    cdef bint has_frames

    cdef int add_to_frame(self, Buffer buffer) except -1


cdef PoolInternals open_pool(device, kind, backing)
cdef StackInternals open_stack(pool, Internals pool_internals, address, size_t size, holder)
