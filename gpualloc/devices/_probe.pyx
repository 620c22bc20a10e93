"""A device's table, call by call, for the contract tests. It checks no argument: a bad handle can crash CUDA."""

from libc.stdint cimport uint64_t, uintptr_t

from gpualloc._driver cimport (
    DEVICE_MEMORY,
    DRIVER_OK,
    IPC_HANDLE_BYTES,
    NOT_CAPTURING,
    CaptureStatus,
    Context,
    Driver,
    MemoryKind,
    Scope,
)
from gpualloc.devices.base cimport BaseDevice

cdef extern from * nogil:
    int __ATOMIC_SEQ_CST
    int __atomic_add_fetch(int* counter, int amount, int order)


cdef void count_destruction(void* counter) noexcept nogil:
    __atomic_add_fetch(<int*>counter, 1, __ATOMIC_SEQ_CST)


cdef tuple dispatch(const Context* context, str name, uint64_t a=0, uint64_t b=0, uint64_t c=0, uint64_t d=0,
                    uint64_t e=0):
    cdef const Driver* table = context.driver
    cdef uintptr_t address = 0
    cdef uint64_t number = 0
    cdef size_t free = 0, total = 0
    cdef void* handle = NULL
    cdef MemoryKind kind = DEVICE_MEMORY
    cdef CaptureStatus status = NOT_CAPTURING
    cdef char[IPC_HANDLE_BYTES] exported
    cdef int code, descriptor = -1

    if name == "is_alive":
        return DRIVER_OK, table.is_alive(context)
    if name == "stream_is_plausible":
        return DRIVER_OK, table.stream_is_plausible(context, <void*>a)
    if name == "pinnable_bytes":
        return DRIVER_OK, table.pinnable_bytes(context)

    if name == "memory_info":
        code = table.memory_info(context, &free, &total)
        return code, (free, total)
    if name == "ipc_handle":
        code = table.ipc_handle(context, a, exported)
        return code, exported[:IPC_HANDLE_BYTES]
    if name == "page_export":
        code = table.page_export(context, a, &descriptor)
        return code, descriptor
    if name == "pointer_kind":
        code = table.pointer_kind(context, a, &kind)
        return code, <int>kind
    if name == "stream_capture_status":
        code = table.stream_capture_status(context, <void*>a, &status)
        return code, <int>status

    if name == "synchronize":
        code = table.synchronize(context)
    elif name == "allocate":
        code = table.allocate(context, <MemoryKind>a, b, &address)
    elif name == "free":
        code = table.free(context, <MemoryKind>a, b)
    elif name == "address_reserve":
        code = table.address_reserve(context, a, &address)
    elif name == "address_free":
        code = table.address_free(context, a, b)
    elif name == "page_create":
        code = table.page_create(context, a, &number)
    elif name == "host_page_create":
        code = table.host_page_create(context, a, &number)
    elif name == "page_import":
        code = table.page_import(context, <int>a, b, &number)
    elif name == "page_release":
        code = table.page_release(context, a)
    elif name == "page_map":
        code = table.page_map(context, a, b, c)
    elif name == "page_unmap":
        code = table.page_unmap(context, a, b)
    elif name == "set_access":
        code = table.set_access(context, a, b, <int>c)
    elif name == "stream_id":
        code = table.stream_id(context, <void*>a, &number)
    elif name == "stream_check_context":
        code = table.stream_check_context(context, <void*>a)
    elif name == "stream_create":
        code = table.stream_create(context, a != 0, &handle)
    elif name == "stream_destroy":
        code = table.stream_destroy(context, <void*>a)
    elif name == "stream_query":
        code = table.stream_query(context, <void*>a)
    elif name == "stream_synchronize":
        code = table.stream_synchronize(context, <void*>a)
    elif name == "stream_wait_event":
        code = table.stream_wait_event(context, <void*>a, <void*>b)
    elif name == "event_create":
        code = table.event_create(context, &handle)
    elif name == "event_destroy":
        code = table.event_destroy(context, <void*>a)
    elif name == "event_record":
        code = table.event_record(context, <void*>a, <void*>b)
    elif name == "event_query":
        code = table.event_query(context, <void*>a)
    elif name == "event_synchronize":
        code = table.event_synchronize(context, <void*>a)
    elif name == "capture_id":
        code = table.capture_id(context, <void*>a, &number)
    elif name == "capture_retain":  # the destructor adds 1 to the C int at `b`
        code = table.capture_retain(context, <void*>a, count_destruction, <void*>b)
    elif name == "copy_async":
        code = table.copy_async(context, a, b, c, <void*>d)
    elif name == "fill_async":
        code = table.fill_async(context, a, b, c, d, <void*>e)
    elif name == "host_register":
        code = table.host_register(context, a, b, c != 0)
    elif name == "host_unregister":
        code = table.host_unregister(context, a)
    elif name == "prefetch_async":
        code = table.prefetch_async(context, a, b, <int>c, <void*>d)
    elif name == "advise":
        code = table.advise(context, a, b, <int>c, <int>d)
    else:
        raise ValueError(f"the table has no call {name!r}")
    return code, address | number | <uintptr_t>handle


def call(BaseDevice device not None, str name, *arguments, bint enter=True, bint relaxed=True):
    """The call's code and its result. Without `relaxed`, the context is current but the capture mode is as it was."""
    cdef const Context* context = &device.context
    cdef Scope outer, inner
    a, b, c, d, e = [argument & 0xFFFFFFFFFFFFFFFF for argument in (*arguments, 0, 0, 0, 0, 0)[:5]]
    if not enter:
        return dispatch(context, name, a, b, c, d, e)
    code = context.driver.enter(context, &outer)
    if code != DRIVER_OK:
        return code, None
    try:
        if not relaxed:
            device.enter(&inner)
            inner.capture_mode = outer.capture_mode
            context.driver.leave(context, &inner)
        return dispatch(context, name, a, b, c, d, e)
    finally:
        context.driver.leave(context, &outer)


def describe(BaseDevice device not None):
    """The plain fields of its Context."""
    cdef const Context* context = &device.context
    return {
        "id": context.id,
        "card": context.card,
        "granularity": context.granularity,
        "has_host_pages": context.has_host_pages,
    }
