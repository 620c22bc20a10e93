# What a Pool and a Stack keep behind their opaque field, and how each is made and ended.

cimport cython

from gpualloc._objects.buffer cimport Internals
from gpualloc._objects.frames cimport OpenFrames


@cython.final
cdef class PoolInternals(Internals):
    cdef object on_out_of_memory
    cdef set reclaiming_threads
    cdef object idle_watch

    cdef int set_budget(self, size_t* setting, str name, value, size_t absent) except -1
    cdef void spare_end_of_card(self, bint is_spared) noexcept
    cdef object trim(self, size_t keep)


@cython.final
cdef class StackInternals(Internals):
    cdef Internals pool_internals
    cdef object holder              # what keeps a caller's region alive
    cdef OpenFrames frames
    cdef bint has_frames            # false until `frame()` is first called, which spares a hit the search


cdef PoolInternals open_pool(device, kind, backing)
cdef StackInternals open_stack(pool, Internals pool_internals, address, size_t size, holder)
