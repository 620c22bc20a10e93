# cython: auto_pickle=False
"""A stream of the driver table, as the Python modules that queue transfers see it."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport free, malloc

from gpualloc._driver cimport CAPTURE_BROKEN, CAPTURING, DRIVER_CAPTURE_IMPLICIT, DRIVER_CAPTURE_INVALIDATED
from gpualloc._driver cimport DRIVER_OK, LEGACY_STREAM, NOT_CAPTURING, CaptureStatus, Context, Scope
from gpualloc._bridge.streams cimport StreamRef, stream_ref
from gpualloc.devices.base cimport BaseDevice, check_driver
from gpualloc.engine.api cimport atomic_add, atomic_load, is_exiting


@cython.final
@cython.no_gc_clear
@cython.internal
cdef class Event:
    """The end of the work that a stream had queued."""

    cdef BaseDevice device
    cdef void* handle

    def __dealloc__(self):
        cdef Scope scope
        # Nobody is left to be told of a failure, so it gets a second try.
        if self.handle != NULL and (self.device.try_enter(&scope) or self.device.try_enter(&scope)):
            self.device.context.driver.event_destroy(&self.device.context, self.handle)
            self.device.context.driver.leave(&self.device.context, &scope)

    def has_passed(self):
        """Never waits. The work of a context that was destroyed has ended too."""
        cdef const Context* context = &self.device.context
        cdef Scope scope
        if not self.device.try_enter(&scope):
            return not is_exiting() and not context.driver.is_alive(context)
        cdef int code = context.driver.event_query(context, self.handle)
        context.driver.leave(context, &scope)
        return code == DRIVER_OK


cdef void let_go(void* holders) noexcept nogil:
    if atomic_add(<int*>holders, -1) == 0:
        free(holders)


@cython.final
@cython.internal
cdef class GraphEnd:
    """The end of a graph, of its executables and of their launches."""

    cdef int* holders               # this object and the graph, either of which may go first

    def __dealloc__(self):
        if self.holders != NULL:
            let_go(self.holders)

    def has_passed(self):
        return atomic_load(self.holders) == 1


@cython.final
cdef class Queue:
    """A stream of `device`. Each call makes that context current, and none breaks another stream's capture."""

    @staticmethod
    def on(BaseDevice device not None, stream):
        return new_queue(device, stream_ref(&device.context, stream))

    @property
    def handle(self):
        """1 for the legacy stream, under either of its names."""
        return <uintptr_t>self.stream.handle or <uintptr_t>LEGACY_STREAM

    def capture_id(self):
        """None unless the stream is capturing."""
        cdef CaptureStatus status = NOT_CAPTURING
        cdef uint64_t capture = 0
        with self.device.entered():
            code = self.context.driver.stream_capture_status(self.context, self.stream.handle, &status)
            if code == DRIVER_OK and status == CAPTURE_BROKEN:
                code = DRIVER_CAPTURE_INVALIDATED
            elif code == DRIVER_OK and status == CAPTURING:
                code = self.context.driver.capture_id(self.context, self.stream.handle, &capture)
        check_driver(code, "cuStreamGetCaptureInfo")
        return capture if status == CAPTURING else None

    def is_tied_to_capture(self):
        """Whether it is capturing, or is the legacy stream while a blocking stream captures."""
        cdef CaptureStatus status = NOT_CAPTURING
        with self.device.entered():
            code = self.context.driver.stream_capture_status(self.context, self.stream.handle, &status)
        check_driver(DRIVER_OK if code == DRIVER_CAPTURE_IMPLICIT else code, "cuStreamIsCapturing")
        return code == DRIVER_CAPTURE_IMPLICIT or status != NOT_CAPTURING

    def copy(self, uintptr_t dst, uintptr_t src, size_t nbytes):
        with self.device.entered(), nogil:
            code = self.context.driver.copy_async(self.context, dst, src, nbytes, self.stream.handle)
        check_driver(code, "cuMemcpyAsync")

    def fill(self, uintptr_t dst, uint64_t value, size_t itemsize, size_t count):
        with self.device.entered(), nogil:
            code = self.context.driver.fill_async(self.context, dst, value, itemsize, count, self.stream.handle)
        check_driver(code, "cuMemsetAsync")

    def prefetch(self, uintptr_t address, size_t nbytes, int location):
        with self.device.entered(), nogil:
            code = self.context.driver.prefetch_async(self.context, address, nbytes, location, self.stream.handle)
        check_driver(code, "cuMemPrefetchAsync")

    def synchronize(self):
        self.device.wait_for(self.stream.handle)

    def record(self):
        cdef Event event = Event.__new__(Event)
        cdef void* handle = NULL
        with self.device.entered():
            check_driver(self.context.driver.event_create(self.context, &handle), "cuEventCreate")
            event.device, event.handle = self.device, handle
            check_driver(self.context.driver.event_record(self.context, handle, self.stream.handle), "cuEventRecord")
        return event

    def follow(self, Queue other not None):
        """Orders later work after what `other` has queued, unless that would cross the edge of a capture.

        Returns False if it would. The stream waits; the host does not.
        """
        if other.handle == self.handle and other.device == self.device:
            return True
        tied = self.is_tied_to_capture()
        if tied != other.is_tied_to_capture():
            return False
        if tied and (LEGACY_STREAM in (self.handle, other.handle) or self.capture_id() != other.capture_id()):
            return False
        cdef Event event = other.record()
        with self.device.entered():
            code = self.context.driver.stream_wait_event(self.context, self.stream.handle, event.handle)
        check_driver(code, "cuStreamWaitEvent")
        return True

    def watch_graph(self):
        """For a stream that is capturing."""
        cdef GraphEnd end = GraphEnd.__new__(GraphEnd)
        end.holders = <int*>malloc(sizeof(int))
        if end.holders == NULL:
            raise MemoryError
        end.holders[0] = 1
        with self.device.entered():
            end.holders[0] = 2
            code = self.context.driver.capture_retain(self.context, self.stream.handle, let_go, end.holders)
        if code != DRIVER_OK:
            end.holders[0] = 1
        check_driver(code, "cuGraphRetainUserObject")
        return end


cdef Queue new_queue(BaseDevice device, StreamRef stream):
    cdef Queue queue = Queue.__new__(Queue)
    queue.device = device
    queue.context = &device.context
    queue.stream = stream
    return queue
