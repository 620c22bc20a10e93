from gpualloc._driver cimport Driver


cdef void add_sharing_calls(Driver* driver) noexcept nogil
