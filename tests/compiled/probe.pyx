"""A device's table, call by call, for the contract tests. It checks no argument: a bad handle can crash CUDA."""

from libc.stdint cimport uint64_t, uintptr_t

from gpualloc._driver cimport DRIVER_OK, IPC_HANDLE_BYTES, CaptureStatus, Context, Driver, MemoryKind, Scope
from gpualloc.devices.base cimport BaseDevice

cdef extern from * nogil:
    int __ATOMIC_SEQ_CST
    int __atomic_add_fetch(int* counter, int amount, int order)


cdef void count_destruction(void* counter) noexcept nogil:
    """What `capture_retain` is given: its second argument is the address of a C int."""
    __atomic_add_fetch(<int*>counter, 1, __ATOMIC_SEQ_CST)


cdef tuple dispatch(const Context* context, str name, uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e):
    cdef const Driver* table = context.driver
    cdef uintptr_t address = 0
    cdef uint64_t number = 0
    cdef size_t free = 0, total = 0
    cdef void* handle = NULL
    cdef MemoryKind kind = <MemoryKind>0
    cdef CaptureStatus status = <CaptureStatus>0
    cdef int descriptor = -1
    cdef char[IPC_HANDLE_BYTES] exported

    if name == "is_alive":
        return DRIVER_OK, table.is_alive(context)
    if name == "stream_is_plausible":
        return DRIVER_OK, table.stream_is_plausible(context, <void*>a)
    if name == "pinnable_bytes":
        return DRIVER_OK, table.pinnable_bytes(context)

    calls = {
        "memory_info": lambda: table.memory_info(context, &free, &total),
        "ipc_handle": lambda: table.ipc_handle(context, a, exported),
        "page_export": lambda: table.page_export(context, a, &descriptor),
        "pointer_kind": lambda: table.pointer_kind(context, a, &kind),
        "stream_capture_status": lambda: table.stream_capture_status(context, <void*>a, &status),
        "synchronize": lambda: table.synchronize(context),
        "allocate": lambda: table.allocate(context, <MemoryKind>a, b, &address),
        "free": lambda: table.free(context, <MemoryKind>a, b),
        "address_reserve": lambda: table.address_reserve(context, a, &address),
        "address_free": lambda: table.address_free(context, a, b),
        "page_create": lambda: table.page_create(context, a, &number),
        "host_page_create": lambda: table.host_page_create(context, a, &number),
        "page_import": lambda: table.page_import(context, <int>a, b, &number),
        "page_release": lambda: table.page_release(context, a),
        "page_map": lambda: table.page_map(context, a, b, c),
        "page_unmap": lambda: table.page_unmap(context, a, b),
        "set_access": lambda: table.set_access(context, a, b, <int>c),
        "stream_id": lambda: table.stream_id(context, <void*>a, &number),
        "stream_check_context": lambda: table.stream_check_context(context, <void*>a),
        "stream_create": lambda: table.stream_create(context, a != 0, &handle),
        "stream_destroy": lambda: table.stream_destroy(context, <void*>a),
        "stream_query": lambda: table.stream_query(context, <void*>a),
        "stream_synchronize": lambda: table.stream_synchronize(context, <void*>a),
        "stream_wait_event": lambda: table.stream_wait_event(context, <void*>a, <void*>b),
        "event_create": lambda: table.event_create(context, &handle),
        "event_destroy": lambda: table.event_destroy(context, <void*>a),
        "event_record": lambda: table.event_record(context, <void*>a, <void*>b),
        "event_record_context": lambda: table.event_record_context(context, <void*>a),
        "event_query": lambda: table.event_query(context, <void*>a),
        "event_synchronize": lambda: table.event_synchronize(context, <void*>a),
        "capture_id": lambda: table.capture_id(context, <void*>a, &number),
        "capture_retain": lambda: table.capture_retain(context, <void*>a, count_destruction, <void*>b),
        "copy_async": lambda: table.copy_async(context, a, b, c, <void*>d),
        "fill_async": lambda: table.fill_async(context, a, b, c, d, <void*>e),
        "host_register": lambda: table.host_register(context, a, b, c != 0),
        "host_unregister": lambda: table.host_unregister(context, a),
        "prefetch_async": lambda: table.prefetch_async(context, a, b, <int>c, <void*>d),
        "advise": lambda: table.advise(context, a, b, <int>c, <int>d),
    }
    if name not in calls:
        raise ValueError(f"the table has no call {name!r}")
    code = calls[name]()
    results = {"memory_info": (free, total), "ipc_handle": exported[:IPC_HANDLE_BYTES], "page_export": descriptor}
    return code, results.get(name, address | number | <uintptr_t>handle | <int>kind | <int>status)  # one at most is set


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
            assert context.driver.enter(context, &inner) == DRIVER_OK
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
        "is_watched": context.is_watched,
    }
