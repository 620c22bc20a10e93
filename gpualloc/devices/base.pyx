# cython: auto_pickle=False
"""What the CUDA and the simulated device have in common: streams, waiting, and being current."""

cimport cython
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.pylifecycle cimport Py_IsInitialized     # false from the start of finalization
from libc.stdint cimport uintptr_t

from gpualloc._driver cimport DRIVER_INVALID_CONTEXT, DRIVER_NOT_INITIALIZED, DRIVER_NOT_READY, DRIVER_OK
from gpualloc._driver cimport IPC_HANDLE_BYTES, PER_THREAD_STREAM
from gpualloc.devices.pthread cimport pthread_atfork

import threading

from gpualloc._base.errors import DriverError


class _ThreadState(threading.local):
    def __init__(self):
        self.devices = []


cdef object this_thread = _ThreadState()
cdef unsigned forks_so_far = 0


cdef void count_fork() noexcept nogil:
    global forks_so_far
    forks_so_far += 1


pthread_atfork(NULL, NULL, count_fork)


cdef unsigned fork_count() noexcept nogil:
    return forks_so_far


cdef BaseDevice innermost_device():
    cdef list devices = this_thread.devices
    return devices[-1] if devices else None


def _error_name(code):
    try:
        from cuda.bindings.driver import CUresult  # slow to import, and needed only now
        return CUresult(code).name
    except (ImportError, ValueError):
        return ""


cdef int check_driver(int code, str call) except -1 nogil:
    if code != DRIVER_OK:
        raise DriverError(code, call, _error_name(code))
    return 0


@cython.final
@cython.internal
@cython.binding(False)
cdef class Entered:
    cdef const Context* context
    cdef Scope scope

    def __enter__(self):
        check_driver(self.context.driver.enter(self.context, &self.scope), "cuCtxPushCurrent")

    def __exit__(self, kind, error, traceback):
        self.context.driver.leave(self.context, &self.scope)


cdef class BaseDevice:
    """One context of one device. Objects that stand for the same context are equal."""

    def __cinit__(self):
        if type(self) is BaseDevice:
            raise TypeError("make a Device or a SimulatedDevice")

    def __dealloc__(self):
        if BaseDevice.may_call(self):
            self.context.driver.release(&self.context)

    cdef void bind(self, const Context* context) noexcept:
        self.context = context[0]
        self.forks = forks_so_far
        context.driver.retain(context)

    cdef bint may_call(self) noexcept:
        return self.context.driver != NULL and self.forks == forks_so_far and Py_IsInitialized()

    cdef bint try_enter(self, Scope* scope) noexcept:
        return self.may_call() and self.context.driver.enter(&self.context, scope) == DRIVER_OK

    cdef object entered(self):
        if self.forks != forks_so_far:
            raise DriverError(DRIVER_NOT_INITIALIZED, "cuCtxPushCurrent", "this device was opened before a fork")
        cdef Entered entered = Entered.__new__(Entered)
        entered.context = &self.context
        return entered

    cdef int check_wait(self, int code, str call) except -1:
        return check_driver(code, call)

    cdef int wait_for(self, void* stream) except -1:
        with self.entered(), nogil:
            code = self.context.driver.stream_synchronize(&self.context, stream)
        return self.check_wait(code, "cuStreamSynchronize")

    @property
    def ordinal(self):
        """The device's number among those that this process sees."""
        return self.context.ordinal

    def stream(self, *, blocking=False):
        """A new stream. A blocking one is implicitly ordered with the legacy default stream."""
        return new_stream(Stream, self, create_stream(self, blocking), False)

    def synchronize(self):
        """Waits for the work of every stream. This invalidates a graph capture that is under way."""
        with self.entered(), nogil:
            code = self.context.driver.synchronize(&self.context)
        self.check_wait(code, "cuCtxSynchronize")

    def _memory_info(self):
        cdef size_t free = 0, total = 0
        with self.entered():
            check_driver(self.context.driver.memory_info(&self.context, &free, &total), "cuMemGetInfo")
        return free, total

    def _ipc_handle(self, uintptr_t address):
        cdef char[IPC_HANDLE_BYTES] handle
        with self.entered():
            check_driver(self.context.driver.ipc_handle(&self.context, address, handle), "cuIpcGetMemHandle")
        return handle[:IPC_HANDLE_BYTES]

    def _can_reach(self, BaseDevice owner not None):
        cdef const Context* context = &self.context
        return context.driver == owner.context.driver and context.driver.can_reach(context, &owner.context)

    cpdef _reach(self, BaseDevice owner, bint whole_allocations):
        if not self._can_reach(owner):
            raise ValueError(f"memory of {owner!r} cannot be reached from {self!r}")
        # Pages are granted by ordinal, which does not tell apart two simulated devices that were given none.
        if self.context.card != owner.context.card and (whole_allocations or self.ordinal == owner.ordinal):
            with self.entered(), nogil:
                check_driver(self.context.driver.enable_peer(&self.context, &owner.context), "cuCtxEnablePeerAccess")

    def __enter__(self):
        this_thread.devices.append(self)
        return self

    def __exit__(self, *exc_info):
        if innermost_device() is not self:
            raise RuntimeError(f"{self!r} is not the device that this thread entered last")
        this_thread.devices.pop()

    def __eq__(self, other):
        if not isinstance(other, BaseDevice):
            return NotImplemented
        return self.context.id == (<BaseDevice>other).context.id

    def __hash__(self):
        return hash(self.context.id)

    def __repr__(self):
        return f"{type(self).__name__}({self.context.ordinal})"


cdef void* create_stream(BaseDevice device, bint blocking) except NULL:
    cdef void* handle = NULL
    with device.entered(), nogil:
        check_driver(device.context.driver.stream_create(&device.context, blocking, &handle), "cuStreamCreate")
    return handle


cdef Stream new_stream(type stream_type, BaseDevice device, void* handle, bint borrowed):
    cdef Stream stream = stream_type.__new__(stream_type)
    stream.device = device
    stream.native = NativeStream.__new__(NativeStream)
    stream.native.handle = handle
    stream.native.borrowed = borrowed
    stream.native.device = device
    return stream


cdef void* parse_handle(object stream) except? NULL:
    handle = stream
    if not PyIndex_Check(stream) or type(stream) is bool:
        protocol = getattr(stream, "__cuda_stream__", None)
        if protocol is None:
            raise TypeError(f"a stream is an integer handle or has __cuda_stream__, but got {type(stream).__name__}")
        answer = protocol() if callable(protocol) else protocol
        if not (isinstance(answer, tuple) and len(answer) == 2 and answer[0] == 0 and PyIndex_Check(answer[1])):
            raise TypeError(f"__cuda_stream__ must give (0, handle), but gave {answer!r}")
        handle = answer[1]
    handle = PyNumber_Index(handle)
    if handle < 0 or handle.bit_length() > 64:
        raise ValueError(f"{handle} is not a stream handle")
    return <void*><uintptr_t>handle


cdef int check_plausible(const Context* context, void* handle) except -1:
    if <uintptr_t>handle > PER_THREAD_STREAM and not context.driver.stream_is_plausible(context, handle):
        raise ValueError(f"{<uintptr_t>handle:#x} is not the handle of a live stream")
    return 0


cdef void* checked_handle(BaseDevice device, object stream) except? NULL:
    cdef const Context* context = &device.context
    cdef void* handle = parse_handle(stream)
    check_plausible(context, handle)
    with device.entered():
        code = context.driver.stream_check_context(context, handle)
    if code == DRIVER_INVALID_CONTEXT:
        raise ValueError(f"stream {<uintptr_t>handle:#x} belongs to another device or context than {device!r}")
    check_driver(code, "cuStreamGetCtx")
    return handle


@cython.no_gc_clear     # the destructor needs `device`
cdef class NativeStream:
    def __dealloc__(self):
        cdef Scope scope
        if self.borrowed or self.device is None or not self.device.try_enter(&scope):
            return
        cdef const Context* context = &self.device.context
        context.driver.stream_destroy(context, self.handle)
        context.driver.leave(context, &scope)


cdef class Stream:
    """A queue of device work, made by a device's `stream()`."""

    def __init__(self):
        raise TypeError("make a stream with a device's stream() method")

    cdef NativeStream open_native(self):
        cdef NativeStream native
        with cython.critical_section(self):
            native = self.native
        if native is None:
            raise ValueError("the stream is closed")
        return native

    @property
    def handle(self):
        """The CUstream, as an integer."""
        return <uintptr_t>self.open_native().handle

    def __cuda_stream__(self):
        return 0, self.handle

    def synchronize(self):
        """Waits for the work queued so far."""
        cdef NativeStream native = self.open_native()
        self.device.wait_for(native.handle)

    def query(self):
        """Whether the work queued so far has finished."""
        cdef NativeStream native = self.open_native()
        with self.device.entered():
            code = self.device.context.driver.stream_query(&self.device.context, native.handle)
        if code == DRIVER_NOT_READY:
            return False
        self.device.check_wait(code, "cuStreamQuery")
        return True

    def wait_stream(self, other):
        """Makes this stream's later work wait for what `other` has queued so far. The host does not wait."""
        cdef NativeStream native = self.open_native()
        cdef const Context* context = &self.device.context
        cdef void* source = checked_handle(self.device, other)
        cdef void* event = NULL
        with self.device.entered():
            check_driver(context.driver.event_create(context, &event), "cuEventCreate")
            try:
                check_driver(context.driver.event_record(context, event, source), "cuEventRecord")
                check_driver(context.driver.stream_wait_event(context, native.handle, event), "cuStreamWaitEvent")
            finally:
                context.driver.event_destroy(context, event)

    def close(self):
        """Lets go of the stream. Queued work still runs, and buffers that were used on it stay valid."""
        with cython.critical_section(self):
            _former, self.native = self.native, None    # it dies once out of sight

    def __enter__(self):
        self.open_native()
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __repr__(self):
        cdef NativeStream native = self.native
        state = "closed" if native is None else hex(<uintptr_t>native.handle)
        return f"<{type(self).__name__} {state} on {self.device!r}>"
