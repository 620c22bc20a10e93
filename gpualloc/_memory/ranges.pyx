"""The driver table's calls on ranges of memory that take no stream, for the Python modules."""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_CheckBuffer
from cpython.buffer cimport PyObject_GetBuffer
from libc.stdint cimport uintptr_t

from gpualloc._driver cimport DEVICE_MEMORY, IPC_HANDLE_BYTES, PAGEABLE_MEMORY, MemoryKind, Scope
from gpualloc._objects.buffer cimport Allocation, Buffer
from gpualloc.devices.base cimport BaseDevice
from gpualloc.engine.api cimport EXACT

from gpualloc._objects.internals import KINDS
from gpualloc.devices import SimulatedDevice


@cython.final
@cython.auto_pickle(False)
cdef class HostRange:
    """The bytes of a host buffer, which can neither go nor move while this lives."""

    cdef Py_buffer view

    def __cinit__(self, owner):
        PyObject_GetBuffer(owner, &self.view, PyBUF_STRIDES)    # no format, which NumPy lacks for some types

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    @staticmethod
    def accepts(owner):
        return PyObject_CheckBuffer(owner)

    @property
    def address(self):
        return <uintptr_t>self.view.buf

    @property
    def nbytes(self):
        return self.view.len

    @property
    def read_only(self):
        return self.view.readonly != 0

    @property
    def is_contiguous(self):
        return PyBuffer_IsContiguous(&self.view, b"C")

    @property
    def is_dense(self):
        """Contiguous in C's order or in Fortran's."""
        return PyBuffer_IsContiguous(&self.view, b"A")


def address_space(BaseDevice device not None):
    """Equal for devices that can reach each other's memory: all real ones, or the contexts of one simulated card."""
    return device.context.card + 1 if isinstance(device, SimulatedDevice) else 0


def is_callable(BaseDevice device not None):
    """False at exit, in a forked child, and once the context has been destroyed."""
    return device.may_call() and device.context.driver.is_alive(&device.context)


def kind_at(BaseDevice device not None, uintptr_t address):
    """None for an address that the driver does not know."""
    cdef MemoryKind kind = PAGEABLE_MEMORY
    cdef Scope scope
    device.enter(&scope)
    cdef int code = device.context.driver.pointer_kind(&device.context, address, &kind)
    device.leave(&scope, code, "cuPointerGetAttributes")
    return None if kind == PAGEABLE_MEMORY else KINDS[<int>kind]


def register(BaseDevice device not None, uintptr_t address, size_t nbytes, bint read_only):
    cdef Scope scope
    cdef int code
    device.enter(&scope)
    with nogil:
        code = device.context.driver.host_register(&device.context, address, nbytes, read_only)
    device.leave(&scope, code, "cuMemHostRegister")


def unregister(BaseDevice device not None, uintptr_t address):
    cdef Scope scope
    cdef int code
    device.enter(&scope)
    with nogil:
        code = device.context.driver.host_unregister(&device.context, address)
    device.leave(&scope, code, "cuMemHostUnregister")


def advise(BaseDevice device not None, uintptr_t address, size_t nbytes, int advice, int location):
    cdef Scope scope
    cdef int code
    device.enter(&scope)
    with nogil:
        code = device.context.driver.advise(&device.context, address, nbytes, advice, location)
    device.leave(&scope, code, "cuMemAdvise")


def ipc_handle(Buffer buffer not None):
    cdef Allocation allocation = buffer.allocation()
    cdef BaseDevice device = allocation.internals.device
    cdef char[IPC_HANDLE_BYTES] handle
    cdef Scope scope
    if allocation.internals.stack != NULL or allocation.internals.engine.space.backing != EXACT:
        raise ValueError("an IPC handle needs an allocation of its own: use a Nursery, or Pool(backing='exact')")
    if allocation.internals.engine.kind != DEVICE_MEMORY:
        raise ValueError(f"only device memory has an IPC handle, and this is {buffer.pool.kind} memory")
    if allocation.block.nbytes == 0:
        raise ValueError("a buffer of no bytes has no IPC handle")
    if buffer.block.ptr != allocation.block.ptr:
        raise ValueError("an IPC handle opens at the start of the allocation, and this view starts later")
    device.enter(&scope)
    cdef int code = device.context.driver.ipc_handle(&device.context, <uintptr_t>allocation.block.ptr, handle)
    device.leave(&scope, code, "cuIpcGetMemHandle")
    return handle[:IPC_HANDLE_BYTES]
