"""The driver table's calls on ranges of memory that take no stream, for the Python modules."""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_CheckBuffer
from cpython.buffer cimport PyObject_GetBuffer
from libc.stdint cimport uintptr_t

from gpualloc._driver cimport PAGEABLE_MEMORY, MemoryKind
from gpualloc.devices.base cimport BaseDevice, check_driver

from gpualloc._base import types
from gpualloc.devices import SimulatedDevice


@cython.final
@cython.auto_pickle(False)
cdef class HostRange:
    """The bytes of a host buffer, which can neither go nor move while this lives."""

    cdef Py_buffer view
    cdef readonly uintptr_t address
    cdef readonly Py_ssize_t nbytes
    cdef readonly bint read_only, is_contiguous
    cdef readonly bint is_dense     # contiguous in C's order or in Fortran's

    def __cinit__(self, owner):
        PyObject_GetBuffer(owner, &self.view, PyBUF_STRIDES)    # no format, which NumPy lacks for some types
        self.address, self.nbytes, self.read_only = <uintptr_t>self.view.buf, self.view.len, self.view.readonly
        self.is_contiguous = PyBuffer_IsContiguous(&self.view, b"C")
        self.is_dense = PyBuffer_IsContiguous(&self.view, b"A")

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    @staticmethod
    def accepts(owner):
        return PyObject_CheckBuffer(owner)


def address_space(BaseDevice device not None):
    """Equal for devices that can reach each other's memory: all real ones, or the contexts of one simulated card."""
    return device.context.card + 1 if isinstance(device, SimulatedDevice) else 0


def is_callable(BaseDevice device not None):
    """False at exit, in a forked child, and once the context has been destroyed."""
    return device.may_call() and device.context.driver.is_alive(&device.context)


def kind_at(BaseDevice device not None, uintptr_t address):
    """None for an address that the driver does not know."""
    cdef MemoryKind kind = PAGEABLE_MEMORY
    with device.entered():
        check_driver(device.context.driver.pointer_kind(&device.context, address, &kind), "cuPointerGetAttributes")
    return None if kind == PAGEABLE_MEMORY else types.KINDS[<int>kind]


def advise(BaseDevice device not None, uintptr_t address, size_t nbytes, int advice, int location):
    with device.entered(), nogil:
        check_driver(device.context.driver.advise(&device.context, address, nbytes, advice, location), "cuMemAdvise")
