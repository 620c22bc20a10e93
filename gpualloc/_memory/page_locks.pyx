# cython: auto_pickle=False
"""The host ranges that are registered with the driver.

The driver refuses overlapping registrations, and copies that run past the end of one. So a range is locked as disjoint,
counted segments, and a copy is cut at their edges.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock
from cpython.pythread cimport PyThread_get_thread_ident, PyThread_release_lock, PyThread_type_lock
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uintptr_t

from gpualloc._driver cimport DRIVER_OK, Context
from gpualloc.devices.base cimport BaseDevice, check_driver
from gpualloc.engine.api cimport is_exiting

import os

from gpualloc._memory import clean_ups, ranges

cdef struct Span:
    size_t space                    # see `ranges.address_space`
    uintptr_t start
    uintptr_t end
    PyObject* segment

ctypedef int (*Comparison)(const void* one, const void* other) noexcept

cdef extern from "<search.h>":      # the C library's balanced tree
    void* tsearch(const void* key, void** root, Comparison compare)
    void* tfind(const void* key, void** root, Comparison compare)
    void* tdelete(const void* key, void** root, Comparison compare)


@cython.final
@cython.internal
cdef class TableLock:
    """Re-entrant, because the collector may drop a claim. Unlike an RLock, it raises no Ctrl-C while it waits."""

    cdef PyThread_type_lock lock
    cdef long holder
    cdef size_t depth

    def renew(self):
        self.lock, self.holder, self.depth = PyThread_allocate_lock(), 0, 0
        if self.lock == NULL:
            raise MemoryError

    def __enter__(self):
        if self.holder != PyThread_get_thread_ident() and not PyThread_acquire_lock(self.lock, NOWAIT_LOCK):
            with nogil:
                PyThread_acquire_lock(self.lock, WAIT_LOCK)
        self.holder = PyThread_get_thread_ident()
        self.depth += 1

    def __exit__(self, *exception):
        self.depth -= 1
        if self.depth == 0:
            self.holder = 0
            PyThread_release_lock(self.lock)


cdef void* table = NULL             # a tree of the segments' spans; it holds a reference to each segment
cdef TableLock table_lock = TableLock()
table_lock.renew()
os.register_at_fork(after_in_child=table_lock.renew)


@cython.final
@cython.internal
cdef class Segment:
    cdef Span span                  # `span.segment` is NULL unless it is in the table
    cdef BaseDevice device
    cdef object owner               # the segment may outlast the registration that made it
    cdef bint is_ours               # False for memory that was page-locked already
    cdef size_t claims


cdef int compare(const void* one, const void* other) noexcept:
    """Spans that overlap are equal."""
    cdef const Span* left = <const Span*>one
    cdef const Span* right = <const Span*>other
    if left.space != right.space:
        return -1 if left.space < right.space else 1
    return -1 if left.end <= right.start else 1 if right.end <= left.start else 0


cdef list overlapping(size_t space, uintptr_t start, uintptr_t end):
    """In order. A search finds the match nearest the root, so this recurses no deeper than the tree is."""
    cdef Span wanted = Span(space, start, end, NULL)
    cdef Span** found = <Span**>tfind(&wanted, &table, compare) if start < end else NULL
    if found == NULL:
        return []
    cdef Segment middle = <Segment>found[0].segment
    return [*overlapping(space, start, middle.span.start), middle, *overlapping(space, middle.span.end, end)]


cdef bint register(BaseDevice device, uintptr_t start, uintptr_t end, bint may_be_read_only) except -1:
    cdef const Context* context = &device.context
    with device.entered(), nogil:   # for writing if the pages allow it: a writable view of the same bytes may come next
        code = context.driver.host_register(context, start, end - start, False)
    if code != DRIVER_OK and ranges.kind_at(device, start) and ranges.kind_at(device, end - 1):
        return False
    if code != DRIVER_OK and may_be_read_only:
        with device.entered(), nogil:
            code = context.driver.host_register(context, start, end - start, True)
    check_driver(code, "cuMemHostRegister")
    return True


cdef int remove(Segment segment) except -1:
    cdef const Context* context = &segment.device.context
    if segment.is_ours and ranges.is_callable(segment.device):
        with segment.device.entered(), nogil:
            check_driver(context.driver.host_unregister(context, segment.span.start), "cuMemHostUnregister")
    if segment.span.segment != NULL:
        tdelete(&segment.span, &table, compare)
        segment.span.segment = NULL
        Py_DECREF(segment)
    return 0


@cython.final
@cython.no_gc_clear
cdef class Claim:
    """Keeps segments registered until it is released or collected."""

    cdef list segments

    def __cinit__(self):
        self.segments = []

    def __del__(self):
        if self.segments and not is_exiting():
            clean_ups.finish(self.release)

    cdef int add(self, Segment segment) except -1:
        if segment.claims:          # the collector may have dropped its last claim since it was looked up
            self.segments.append(segment)
            segment.claims += 1
        return 0

    cdef int add_new(self, BaseDevice device, uintptr_t start, uintptr_t end, host) except -1:
        cdef Segment segment = Segment.__new__(Segment)
        segment.span = Span(ranges.address_space(device), start, end, NULL)
        segment.device, segment.owner, segment.claims = device, host, 1
        self.segments.append(segment)
        segment.is_ours = register(device, start, end, host.read_only)
        if tsearch(&segment.span, &table, compare) == NULL:
            raise MemoryError
        segment.span.segment = <PyObject*>segment
        Py_INCREF(segment)
        return 0

    def edges(self):
        cdef Segment segment
        return [edge for segment in self.segments for edge in (segment.span.start, segment.span.end)]

    def release(self):
        cdef Segment segment
        while self.segments:
            with table_lock:
                segment = self.segments[-1]
                if segment.claims == 1:
                    remove(segment)
                segment.claims -= 1
                self.segments.pop()
            segment = None          # outside the lock, because that may run its owner's destructor


def lock_pages(BaseDevice device not None, host):
    """Registers the parts of `host` that are not registered yet, and claims all of it."""
    cdef Claim claim = Claim()
    cdef Segment segment
    start, end = host.address, host.address + host.nbytes
    with table_lock:
        try:
            for segment in overlapping(ranges.address_space(device), start, end):
                if ranges.is_callable(segment.device):
                    claim.add(segment)
                else:
                    remove(segment)
            edges = [start, *claim.edges(), end]
            for gap_start, gap_end in zip(edges[::2], edges[1::2]):
                if gap_start < gap_end:
                    claim.add_new(device, gap_start, gap_end, host)
        except BaseException:
            claim.release()
            raise
    return claim


def claim_locked(BaseDevice device not None, uintptr_t address, size_t nbytes):
    """Claims the parts of a range that are registered."""
    cdef Claim claim = Claim()
    if table != NULL:
        with table_lock:
            for segment in overlapping(ranges.address_space(device), address, address + nbytes):
                claim.add(segment)
    return claim
