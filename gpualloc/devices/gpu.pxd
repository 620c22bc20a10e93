from gpualloc._driver cimport Context
from gpualloc.devices.base cimport BaseDevice


cdef class Device(BaseDevice):
    pass


cdef Device primary_gpu(object ordinal)
cdef Device current_gpu()
cdef bint is_real(const Context* context) except -1     # of a GPU, and not simulated
