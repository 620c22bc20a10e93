"""CuPy's allocation hook. Compiled, as it stands in for compiled code on the path of every array."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport intptr_t

from gpualloc._objects.buffer cimport Buffer

from gpualloc._pools.defaults import on_replacement
from gpualloc._base.errors import OutOfMemoryError

cdef enum:
    ALIGNMENT = 512                 # what CuPy's pool gives, and what a texture over an array needs


# CuPy's two constructors cost more than the allocation, and its wheels have no .pxd for these types. So their fields
# are filled in directly, if `has_known_layout` finds them where they are in CuPy 14.
cdef struct UnownedMemoryFields:
    intptr_t ptr
    size_t size
    int device_id
    PyObject* owner

cdef struct MemoryPointerFields:
    void* methods
    intptr_t ptr
    int device_id
    PyObject* memory


cdef inline void* fields_of(instance) noexcept:
    return <char*><PyObject*>instance + sizeof(PyObject)


cdef inline object blank(cls):
    return (<PyTypeObject*>cls).tp_new(<type>cls, <PyObject*>(), NULL)


cdef inline void store(PyObject** field, value) noexcept:
    Py_INCREF(value)
    Py_XDECREF(field[0])
    field[0] = <PyObject*>value


cdef bint has_known_layout(memory_type, pointer_type) except -1:
    if memory_type.__basicsize__ != sizeof(PyObject) + sizeof(UnownedMemoryFields):
        return False
    if pointer_type.__basicsize__ != sizeof(PyObject) + sizeof(MemoryPointerFields):
        return False
    owner = object()
    memory = memory_type(1000, 2000, owner, 3)
    pointer = pointer_type(memory, 40)
    cdef UnownedMemoryFields* inner = <UnownedMemoryFields*>fields_of(memory)
    cdef MemoryPointerFields* outer = <MemoryPointerFields*>fields_of(pointer)
    return (
        inner.ptr == 1000 and inner.size == 2000 and inner.device_id == 3 and inner.owner == <PyObject*>owner
        and outer.ptr == 1040 and outer.device_id == 3 and outer.memory == <PyObject*>memory
    )


cdef inline size_t padding(size_t value) noexcept:
    return -value & (ALIGNMENT - 1)


@cython.final
@cython.auto_pickle(False)
cdef class Allocator:
    """Takes what it needs of CuPy once, so that a call looks nothing up."""

    cdef object current_device, current_stream, null_stream, memory_type, pointer_type, pool_of, translate
    cdef dict allocators            # by ordinal: the default pool's `allocate`
    cdef readonly bint fills_fields

    def __init__(self, cuda, translate, pool_of):
        self.current_device = cuda.runtime.getDevice
        self.current_stream = cuda.get_current_stream
        self.null_stream = cuda.Stream.null
        self.memory_type = cuda.UnownedMemory
        self.pointer_type = cuda.MemoryPointer
        self.fills_fields = has_known_layout(self.memory_type, self.pointer_type)
        self.translate = translate
        self.pool_of = pool_of
        self.allocators = {}
        on_replacement(self._forget_pools)

    def _forget_pools(self):
        with cython.critical_section(self):
            _former, self.allocators = self.allocators, {}  # a lookup that is under way stores into the former

    cdef object allocator_of(self, ordinal):
        with cython.critical_section(self):
            allocators = self.allocators
        allocate = allocators.get(ordinal)
        if allocate is None:
            allocate = allocators[ordinal] = self.pool_of(ordinal).allocate
        return allocate

    cdef object wrap(self, Buffer buffer, size_t size, int ordinal):
        cdef intptr_t ptr = <intptr_t>buffer.block.ptr + padding(<size_t>buffer.block.ptr)
        if not self.fills_fields:
            return self.pointer_type(self.memory_type(ptr, size, buffer, ordinal), 0)
        memory = blank(self.memory_type)
        pointer = blank(self.pointer_type)
        cdef UnownedMemoryFields* inner = <UnownedMemoryFields*>fields_of(memory)
        cdef MemoryPointerFields* outer = <MemoryPointerFields*>fields_of(pointer)
        inner.ptr = outer.ptr = ptr
        inner.device_id = outer.device_id = ordinal
        inner.size = size
        store(&inner.owner, buffer)
        store(&outer.memory, memory)
        return pointer

    def malloc(self, size):
        cdef Buffer buffer
        cdef size_t nbytes = size
        if padding(nbytes):         # whole units keep the next block aligned too
            size = <object>nbytes + padding(nbytes)
            nbytes = size
        ordinal = self.current_device()
        stream = self.current_stream(ordinal)
        if stream is self.null_stream:
            stream = None
        allocate = self.allocator_of(ordinal)
        try:
            buffer = allocate(size, stream)
            if padding(<size_t>buffer.block.ptr):   # it lies behind another library's block
                buffer.free()
                buffer = allocate(size + ALIGNMENT, stream)
        except OutOfMemoryError as error:
            raise self.translate(error) from error
        return self.wrap(buffer, nbytes, ordinal)
