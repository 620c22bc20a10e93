cimport cython

from gpualloc._bridge.streams cimport StreamRef
from gpualloc._driver cimport Context
from gpualloc.devices.base cimport BaseDevice


@cython.final
cdef class Queue:
    cdef readonly BaseDevice device
    cdef const Context* context
    cdef StreamRef stream


cdef Queue new_queue(BaseDevice device, StreamRef stream)
