# DLPack capsules, versioned and legacy.

cdef extern from "Python.h" nogil:
    bint Py_IsInitialized()
    bint PyCapsule_IsValid(PyObject* capsule, const char* name)
    void* PyCapsule_GetPointer(PyObject* capsule, const char* name)
    ctypedef void (*CapsuleDestructor "PyCapsule_Destructor")(PyObject* capsule) noexcept
    object capsule_new "PyCapsule_New"(void* pointer, const char* name, CapsuleDestructor destructor)

# The layouts of DLPack 1.0's DLTensor, DLManagedTensor and DLManagedTensorVersioned.
cdef struct Tensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t type_code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides                # in items
    uint64_t byte_offset

cdef struct Legacy:
    Tensor tensor
    PyObject* owner
    void (*deleter)(Legacy*) noexcept nogil

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    PyObject* owner
    void (*deleter)(Versioned*) noexcept nogil
    uint64_t flags
    Tensor tensor

cdef enum:
    IS_COPIED = 2

cdef const char* LEGACY_NAME = "dltensor"
cdef const char* VERSIONED_NAME = "dltensor_versioned"


cdef void release(void* managed, PyObject* owner) noexcept nogil:
    """Consumers call this from any thread, with or without the GIL, and even after the interpreter has ended."""
    free(managed)
    if Py_IsInitialized() and not is_exiting():
        with gil:
            Py_XDECREF(owner)


cdef void delete_legacy(Legacy* managed) noexcept nogil:
    release(managed, managed.owner)


cdef void delete_versioned(Versioned* managed) noexcept nogil:
    release(managed, managed.owner)


cdef void delete_unless_consumed(PyObject* capsule) noexcept nogil:
    """A consumer renames the capsule, and then owes the deleter's call."""
    if PyCapsule_IsValid(capsule, VERSIONED_NAME):
        delete_versioned(<Versioned*>PyCapsule_GetPointer(capsule, VERSIONED_NAME))
    elif PyCapsule_IsValid(capsule, LEGACY_NAME):
        delete_legacy(<Legacy*>PyCapsule_GetPointer(capsule, LEGACY_NAME))


cdef int describe(Tensor* tensor, int64_t* extents, tuple shape) except -1:
    cdef int64_t stride = 1
    tensor.ndim = len(shape)
    tensor.lanes = 1
    tensor.shape = extents
    tensor.strides = extents + tensor.ndim
    for axis in reversed(range(tensor.ndim)):
        tensor.shape[axis] = shape[axis]
        tensor.strides[axis] = stride
        stride *= max(tensor.shape[axis], 1)
    return 0


cdef object new_capsule(owner, uintptr_t address, tuple shape, item_type, device, bint versioned, bint copied):
    """A capsule of a C-contiguous tensor, which keeps `owner` until its consumer is done."""
    cdef size_t header = sizeof(Versioned) if versioned else sizeof(Legacy)
    cdef char* managed = <char*>calloc(1, header + 2 * len(shape) * sizeof(int64_t))
    if managed == NULL:
        raise MemoryError
    cdef Tensor* tensor = &(<Versioned*>managed).tensor if versioned else &(<Legacy*>managed).tensor
    try:
        describe(tensor, <int64_t*>(managed + header), shape)
        tensor.data = <void*>address
        tensor.type_code, tensor.bits = item_type
        tensor.device_type, tensor.device_id = device
        capsule = capsule_new(managed, VERSIONED_NAME if versioned else LEGACY_NAME, delete_unless_consumed)
    except BaseException:
        free(managed)
        raise
    Py_INCREF(owner)
    if versioned:
        (<Versioned*>managed)[0] = Versioned(1, 0, <PyObject*>owner, delete_versioned, IS_COPIED * copied, tensor[0])
    else:
        (<Legacy*>managed)[0] = Legacy(tensor[0], <PyObject*>owner, delete_legacy)
    return capsule
