"""Starts CUDA, and opens its contexts for the table."""

from cuda.bindings cimport cydriver as cu
from libc cimport stdlib
from libc.errno cimport EFAULT, errno
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy, memset
from posix.unistd cimport F_OK, access, usleep

from gpualloc._driver cimport (
    CAPTURING,
    DEVICE_MEMORY,
    DRIVER_CAPTURE_INVALIDATED,
    DRIVER_CONTEXT_DESTROYED,
    DRIVER_INVALID_CONTEXT,
    DRIVER_INVALID_VALUE,
    DRIVER_NOT_INITIALIZED,
    DRIVER_NOT_SUPPORTED,
    DRIVER_OK,
    HOST_LOCATION,
    IPC_HANDLE_BYTES,
    LEGACY_STREAM,
    MANAGED_MEMORY,
    NOT_CAPTURING,
    PAGEABLE_MEMORY,
    PER_THREAD_STREAM,
    PINNED_MEMORY,
    CaptureStatus,
    Context,
    Destructor,
    Driver,
    Gate,
    MemoryKind,
    Scope,
)
from gpualloc.devices cimport host_memory
from gpualloc.devices.base cimport BaseDevice, check_driver
from gpualloc.devices.pthread cimport pthread_atfork

from gpualloc._base.errors import DriverError
from gpualloc.devices.cuda import interposer

include "table.pyx"

cdef bint is_watched = False


def start():
    """cydriver's first call takes the GIL and may raise, so this comes before any call of the table."""
    global is_watched, interposers_gate
    cdef size_t destroy = 0, interposed_destroy = interposer.address_of("cuStreamDestroy_v2")   # loads it first
    try:
        code = cu.cuInit(0)
    except Exception as error:  # what cuda.bindings raises without libcuda differs between its releases
        raise DriverError(100, "cuInit", "no NVIDIA driver for CUDA 12 or later could be loaded") from error
    if code == cu.CUDA_ERROR_NO_DEVICE:
        raise DriverError(100, "cuInit", "the driver sees no GPU (check CUDA_VISIBLE_DEVICES)")
    check_driver(code, "cuInit")
    find_direct_calls()
    pthread_atfork(NULL, NULL, note_fork)   # only now: a child forked after a failed start may still succeed
    # The interposer counts only if the driver's own lookup leads to it, as it must for the libraries.
    find("cuStreamDestroy", &destroy)
    is_watched = destroy == interposed_destroy
    if is_watched:
        interposers_gate = <const Gate* (*)() noexcept nogil><size_t>interposer.address_of("gpualloc_gate")


def driver_version():
    cdef int version = 0
    check_driver(cu.cuDriverGetVersion(&version), "cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def card_count():
    cdef int count = 0
    check_driver(cu.cuDeviceGetCount(&count), "cuDeviceGetCount")
    return count


def describe_card(int ordinal):
    """Its name and total bytes."""
    cdef char[256] name
    cdef size_t total = 0
    check_driver(cu.cuDeviceGetName(name, sizeof(name), ordinal), "cuDeviceGetName")
    check_driver(cu.cuDeviceTotalMem(&total, ordinal), "cuDeviceTotalMem")
    return (<char*>name).decode(errors="replace"), total


def bus_id(int ordinal):
    cdef char[32] text
    check_driver(cu.cuDeviceGetPCIBusId(text, sizeof(text), ordinal), "cuDeviceGetPCIBusId")
    return (<char*>text).decode()


cdef uint64_t identity_of(int ordinal) except? 0:
    """Other processes may number the cards differently. The function of cuda-bindings 12 cannot tell MIG's apart."""
    cdef int (*read_uuid)(char* uuid, int ordinal) noexcept nogil
    cdef char[16] uuid
    find("cuDeviceGetUuid", &read_uuid)
    check_driver(read_uuid(uuid, ordinal), "cuDeviceGetUuid")
    return int.from_bytes(uuid[:8], "big")


cdef size_t granularity_of(cu.CUmemAllocationProp* properties, int ordinal,
                           cu.CUdevice_attribute support) noexcept:
    """0 if the device has no such pages."""
    cdef size_t granularity = 0
    if has_attribute(ordinal, support):
        cu.cuMemGetAllocationGranularity(&granularity, properties, cu.CU_MEM_ALLOC_GRANULARITY_MINIMUM)
    return granularity


cdef void describe_pages(Context* context) noexcept:
    cdef cu.CUmemAllocationProp card, host
    page_properties(context, &card)
    host_page_properties(context, &host)
    context.granularity = granularity_of(
        &card, context.ordinal, cu.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    )
    cdef size_t on_host = granularity_of(
        &host, context.ordinal, cu.CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    )
    # A host page must be able to take the place of any page of the card.
    context.has_host_pages = 0 < on_host <= context.granularity and context.granularity % on_host == 0


# The driver needs some of the memory that it reports as free, for page tables among other things. Finding that out by
# trying costs seconds on a large card: every page is created, and then released again.
cdef size_t DRIVER_MARGIN = 32 << 20


def retain_primary(int ordinal):
    """Never released, as the CUDA runtime never does: that would destroy it under libraries that only borrow it."""
    cdef cu.CUcontext handle = NULL
    with nogil:  # making a context takes hundreds of milliseconds
        check_driver(cu.cuDevicePrimaryCtxRetain(&handle, ordinal), "cuDevicePrimaryCtxRetain")
    return <size_t>handle


def bind(BaseDevice device not None, size_t handle):
    cdef Context context
    cdef unsigned flags = 0
    cdef int primary_is_active = 0
    memset(&context, 0, sizeof(context))
    context.driver, context.handle = &table, <void*>handle
    check_driver(direct.context_id(<cu.CUcontext>handle, <unsigned long long*>&context.id), "cuCtxGetId")
    check_driver(cu.cuCtxPushCurrent(<cu.CUcontext>handle), "cuCtxPushCurrent")
    code = cu.cuCtxGetDevice(&context.ordinal)
    pop()
    check_driver(code, "cuCtxGetDevice")
    cu.cuDevicePrimaryCtxGetState(context.ordinal, &flags, &primary_is_active)
    if primary_is_active and retain_primary(context.ordinal) != handle:  # a private one stays its maker's to destroy
        cu.cuDevicePrimaryCtxRelease(context.ordinal)
    context.card, context.identity = context.ordinal, identity_of(context.ordinal)
    context.total_bytes, context.unusable_bytes = describe_card(context.ordinal)[1], DRIVER_MARGIN
    context.is_watched = is_watched
    describe_pages(&context)
    device.bind(&context)


def current_context():
    """This thread's handle, or 0; and whether that context still exists."""
    cdef cu.CUcontext handle = NULL
    cdef unsigned long long id = 0
    direct.current_context(&handle)
    return <size_t>handle, handle != NULL and direct.context_id(handle, &id) == DRIVER_OK


def push(BaseDevice device not None):
    if not is_alive(&device.context):
        check_driver(DRIVER_CONTEXT_DESTROYED, "cuCtxPushCurrent")
    check_driver(cu.cuCtxPushCurrent(<cu.CUcontext>device.context.handle), "cuCtxPushCurrent")


def pop():
    cdef cu.CUcontext popped
    cu.cuCtxPopCurrent(&popped)  # fails only if destroying the context has popped it already
