cimport cython

from gpualloc._objects.buffer cimport Buffer


@cython.final
cdef class OpenFrames:                  # of one Stack
    cdef dict by_owner                  # id of a generator's call or of a context -> its frames, outermost first
    cdef Py_ssize_t in_generators

    cdef object new_frame(self)
    cdef int add(self, Buffer buffer) except -1     # to the frame that the running code is inside, if any
