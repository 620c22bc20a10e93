from libc.stdio cimport fputs, stderr
from libc.stdlib cimport abort, free, malloc
from libc.time cimport time, time_t

from gpualloc._driver cimport DRIVER_OK, LEGACY_STREAM, NOT_CAPTURING, PER_THREAD_STREAM, CaptureStatus, Scope
from gpualloc.devices.base cimport BaseDevice
from gpualloc.devices.pthread cimport pthread_atfork, pthread_mutex_init, pthread_mutex_lock, pthread_mutex_t
from gpualloc.devices.pthread cimport pthread_mutex_unlock, pthread_self

cdef struct Capture:
    Capture* next
    uint64_t context_id
    void* stream
    unsigned long thread
    time_t asked_after              # 0 for never

cdef time_t SECONDS_TO_BEGIN = 2    # from a library's word that a capture is coming, to its call of the driver

cdef pthread_mutex_t mutex          # taken after a pool's lock
cdef Capture* captures = NULL
cdef Listener on_capture = NULL, on_stream_end = NULL


cdef void lock() noexcept nogil:
    pthread_mutex_lock(&mutex)


cdef void watch_leave() noexcept nogil:
    pthread_mutex_unlock(&mutex)


cdef void watch_listen(Listener before_capture, Listener before_stream_ends) noexcept nogil:
    global on_capture, on_stream_end
    on_capture, on_stream_end = before_capture, before_stream_ends


cdef void watch_capture_begins(uint64_t context_id, void* stream, bint stream_lasts) noexcept nogil:
    global captures
    cdef Capture* capture = <Capture*>malloc(sizeof(Capture))
    if capture == NULL:
        fputs("gpualloc: the host has no memory left to note a capture\n", stderr)
        abort()
    if on_capture != NULL:
        on_capture(context_id, stream)
    lock()
    capture[0] = Capture(captures, context_id, stream, pthread_self(), (time(NULL) + SECONDS_TO_BEGIN) * stream_lasts)
    captures = capture
    watch_leave()


cdef void forget(Capture** link) noexcept nogil:
    cdef Capture* capture = link[0]
    link[0] = capture.next
    free(capture)


cdef bint is_on(Capture* capture, uint64_t context_id, void* stream) noexcept nogil:
    cdef bint is_another_threads = <size_t>stream == PER_THREAD_STREAM and capture.thread != pthread_self()
    return capture.context_id == context_id and capture.stream == stream and not is_another_threads


cdef void watch_capture_ended(uint64_t context_id, void* stream) noexcept nogil:
    """A stream stands twice while a second capture is being refused there."""
    cdef Capture** link = &captures
    lock()
    while link[0] != NULL and not is_on(link[0], context_id, stream):
        link = &link[0].next
    if link[0] != NULL:
        forget(link)
    watch_leave()


cdef void watch_stream_ends(uint64_t context_id, void* stream) noexcept nogil:
    if on_stream_end != NULL:
        on_stream_end(context_id, stream)


cdef bint has_lapsed(Capture* capture, const Context* context) noexcept nogil:
    """PyTorch says nothing of a capture that fails."""
    cdef CaptureStatus status
    if capture.asked_after == 0 or time(NULL) <= capture.asked_after:
        return False
    cdef int code = context.driver.stream_capture_status(context, capture.stream, &status)
    return code == DRIVER_OK and status == NOT_CAPTURING


cdef bint watch_enter(const Context* context) noexcept nogil:
    cdef Capture** link = &captures
    lock()
    while link[0] != NULL:
        if link[0].context_id != context.id:
            link = &link[0].next
        elif has_lapsed(link[0], context):
            forget(link)
        else:
            watch_leave()
            return False
    return True


cdef bint watch_enter_for(const Context* context, void* stream) noexcept nogil:
    if watch_enter(context):
        return True
    lock()
    cdef Capture* capture = captures if <size_t>stream > LEGACY_STREAM else NULL    # that one cannot join
    while capture != NULL and (capture.context_id != context.id or capture.thread == pthread_self()):
        capture = capture.next
    if capture != NULL:
        watch_leave()
    return capture == NULL


cdef bint watch_may_clear(const Context* context) noexcept nogil:
    cdef bint has_any = False, has_own = False
    lock()
    cdef Capture* capture = captures
    while capture != NULL:
        has_any |= capture.context_id == context.id
        has_own |= capture.context_id == context.id and capture.thread == pthread_self()
        capture = capture.next
    watch_leave()
    return has_any and not has_own


def announce_capture(BaseDevice device not None, size_t stream, bint stream_lasts):
    """For a library's hook. False, and nothing to withdraw, where the pools will hear of it anyway."""
    if device.context.is_watched:
        return False
    with nogil:
        watch_capture_begins(device.context.id, <void*>stream, stream_lasts)
    return True


def withdraw_capture(BaseDevice device not None, size_t stream):
    with nogil:
        watch_capture_ended(device.context.id, <void*>stream)


def is_capturing(BaseDevice device not None, size_t stream):
    """True also of a capture that has been broken, until it is ended."""
    cdef const Context* context = &device.context
    cdef CaptureStatus status
    cdef Scope scope
    if not device.try_enter(&scope):
        return False
    cdef int code = context.driver.stream_capture_status(context, <void*>stream, &status)
    context.driver.leave(context, &scope)
    return code == DRIVER_OK and status != NOT_CAPTURING


def hook_addresses():
    """For the interposer."""
    return <size_t>watch_capture_begins, <size_t>watch_capture_ended, <size_t>watch_stream_ends


pthread_mutex_init(&mutex, NULL)
pthread_atfork(lock, watch_leave, watch_leave)
