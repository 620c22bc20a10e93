# cython: auto_pickle=False
"""Pooled memory between processes. Neither side needs the GIL: MPI's callers may keep it, or have outlived Python."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc cimport errno
from libc.stdint cimport SIZE_MAX, uint64_t, uintptr_t
from libc.stdio cimport fprintf, snprintf, stderr
from libc.stdlib cimport atexit, calloc, free, malloc
from libc.string cimport memcmp, memcpy, memset, strlen
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport close, usleep

from gpualloc._base.private_sockets cimport POLLIN, poll, pollfd, socket_accept, socket_bind, socket_connect
from gpualloc._base.private_sockets cimport socket_pair, socket_receive_with, socket_send_with, thread_start
from gpualloc._bridge.status cimport check_status
from gpualloc._driver cimport DRIVER_CAPTURE_IMPLICIT, DRIVER_CAPTURE_UNSUPPORTED, DRIVER_INVALID_CONTEXT
from gpualloc._driver cimport DRIVER_INVALID_VALUE, DRIVER_NOT_SUPPORTED, DRIVER_OK, DRIVER_OUT_OF_MEMORY
from gpualloc._driver cimport IPC_HANDLE_BYTES, Context, Driver, Gate, Scope
from gpualloc.devices.base cimport BaseDevice, check_driver, fork_count
from gpualloc.devices.gpu cimport resolve_device
from gpualloc.devices.pthread cimport pthread_atfork, pthread_mutex_init, pthread_mutex_lock, pthread_mutex_t
from gpualloc.devices.pthread cimport pthread_mutex_unlock
from gpualloc.devices.watch cimport watch_enter, watch_leave
from gpualloc.engine.api cimport DRIVER_ERROR, IN_REGISTERING, OK, OUT_OF_HOST_MEMORY, OUT_OF_MEMORY, ExportedPage
from gpualloc.engine.api cimport Description, Hold, Interest, atomic_add, atomic_load, export_block, export_close
from gpualloc.engine.api cimport export_find, export_list, export_listen, export_open, export_page
from gpualloc.engine.api cimport TRY_LATER, is_exiting, last_failure, registry_leave, registry_next

import os
import time

from gpualloc.devices.cuda import interposer

# Each uses only those above it.
include "sharing/protocol.pyx"
include "sharing/channels.pyx"
include "sharing/lending.pyx"
include "sharing/mirrors.pyx"
include "sharing/borrowing.pyx"
include "sharing/legacy.pyx"

export_listen(recall, before_reuse)

PATIENCE_SECONDS = PATIENCE


cdef bytes publish(PoolState* engine, BlockHandle block, size_t offset, size_t nbytes, bint is_legacy):
    cdef char[IPC_HANDLE_BYTES] handle
    cdef uint64_t key = 0
    cdef int code
    with nogil:
        check_status(export_block(engine, &block, is_legacy, &key))
        code = handle_make(key, offset, nbytes, handle)
    if code != 0:
        raise OSError(code, f"gpualloc cannot listen for other processes: {os.strerror(code)}")
    return handle[:IPC_HANDLE_BYTES if is_legacy else sizeof(Handle)]


def is_handle(bytes handle not None):
    return is_ours(handle, len(handle))


@cython.final
@cython.no_gc
cdef class Mapping:
    """The memory of another process's handle. Dropping it waits for the device, and gives the memory back.

    With `keeps_pages` they stay mapped for the next one.
    """

    cdef Opening* opening
    cdef readonly uintptr_t address
    cdef readonly size_t nbytes

    def __cinit__(self, bytes handle not None, BaseDevice device not None, bint keeps_pages=False):
        cdef const char* given = handle
        cdef double deadline = seconds_now() + PATIENCE_SECONDS
        cdef Outcome outcome = refused(INTERRUPTED)
        if not is_handle(handle):
            raise ValueError("these bytes are not a handle from Buffer.export")
        if not device.may_call():
            device.entered()        # which says why
        while outcome.refusal in (INTERRUPTED, PARKED):
            if outcome.refusal == PARKED:
                time.sleep(TICK_MILLISECONDS / 1000.0)
                deadline = seconds_now() + PATIENCE_SECONDS
            PyErr_CheckSignals()
            with nogil:
                outcome = opening_open(given, &device.context, deadline - seconds_now(), False, &self.opening)
        check_outcome(outcome)
        self.opening.unmaps = not keeps_pages
        self.address, self.nbytes = self.opening.address, self.opening.nbytes

    def __dealloc__(self):
        if self.opening != NULL and not is_exiting():
            with nogil:
                opening_close(self.opening)


cdef int check_outcome(Outcome outcome) except -1:
    if outcome.refusal == ACCEPTED:
        return 0
    if outcome.refusal == DRIVER_FAILED:
        check_driver(outcome.code, "cuMemExportToShareableHandle" if outcome.call == NULL else outcome.call.decode())
    reason = explain(outcome.refusal).decode()
    if outcome.refusal == NO_RESOURCES:
        raise OSError(outcome.code, reason)
    if outcome.refusal == SILENT:
        raise TimeoutError(f"{reason} in {PATIENCE_SECONDS:g} s")
    raise ValueError(reason)
