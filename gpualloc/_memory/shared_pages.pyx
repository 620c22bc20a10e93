# cython: auto_pickle=False
"""The pages under a range of memory: exported by the process that owns it, and mapped by another."""

cimport cython
from libc.stdint cimport uint64_t

from gpualloc._driver cimport DRIVER_OK, Context, Scope
from gpualloc._bridge.status cimport check_status
from gpualloc.devices.base cimport BaseDevice, check_driver
from gpualloc.engine.api cimport INVALID_ARGUMENT, ExportedPage, Space, export_begin, export_end, export_is_live
from gpualloc.engine.api cimport export_page

from gpualloc._memory import clean_ups

STALE = "the handle is stale: its buffer has been freed"


@cython.final
cdef class Offer:
    """A range that other processes may open for as long as its block lives. It does not keep the block."""

    @property
    def identity(self):
        return self.block.token, self.address, self.nbytes

    def is_live(self):
        if self.weak_share is not None:
            return self.weak_share.lock() is not None
        cdef bint is_live
        with nogil:
            is_live = export_is_live(self.engine, &self.block)
        return is_live


cdef Offer offer_block(PoolState* engine, BlockHandle block):
    cdef Offer offer = Offer.__new__(Offer)
    offer.engine, offer.block, offer.address, offer.nbytes = engine, block, <uintptr_t>block.ptr, block.nbytes
    return offer


@cython.final
@cython.no_gc_clear
cdef class Loan:
    """One opening of an offer. While it lasts, the pages stay on the card, and a Buffer's block stays live."""

    cdef Offer offer
    cdef object share
    cdef Space* space

    def __cinit__(self, Offer offer not None):
        cdef int status
        self.offer = offer
        if offer.weak_share is not None:
            self.share = offer.weak_share.lock()
            if self.share is None:
                raise ValueError(STALE)
        with nogil:
            status = export_begin(offer.engine, &offer.block, &self.space)
        check_live(status)
        if self.space == NULL:
            raise ValueError("the buffer is asleep or has spilled: its owner must call pool.wake() first")

    def __dealloc__(self):
        if self.space != NULL:
            with nogil:
                export_end(self.space, self.offer.block.nbytes)

    def page_at(self, size_t offset):
        """The page's offset from the range's start, its size, and a descriptor for the caller to close."""
        cdef ExportedPage page
        cdef int status
        if offset >= self.offer.nbytes:
            raise ValueError("the handle does not match its buffer")
        with nogil:
            status = export_page(self.offer.engine, &self.offer.block, self.offer.address + offset, &page)
        check_live(status)
        return <long long>(page.address - self.offer.address), page.size, page.descriptor


cdef int check_live(int status) except -1:
    if status == INVALID_ARGUMENT:
        raise ValueError(STALE)
    return check_status(status)


@cython.final
@cython.internal
@cython.no_gc                       # or the collector could close the loan's socket while the pages are still mapped
cdef class ImportedPages:
    """What a Mapping has taken from the driver so far. It outlives the Mapping if giving that back fails."""

    cdef BaseDevice device
    cdef object give_back
    cdef list handles               # (handle, size) of each page
    cdef uintptr_t base
    cdef size_t size, mapped

    def release(self):
        cdef Context* context = &self.device.context
        cdef Scope scope
        if not self.device.may_call():
            return
        cdef bint is_alive = context.driver.is_alive(context)   # pages outlive their context
        if is_alive and self.mapped > 0:
            self.device.synchronize()
        if is_alive:
            self.device.enter(&scope)
        try:
            if self.mapped > 0:
                check_driver(context.driver.page_unmap(context, self.base, self.mapped), "cuMemUnmap")
                self.mapped = 0
            while self.handles:
                check_driver(context.driver.page_release(context, self.handles[-1][0]), "cuMemRelease")
                self.handles.pop()
            if self.base != 0:
                check_driver(context.driver.address_free(context, self.base, self.size), "cuMemAddressFree")
                self.base = 0
        finally:
            if is_alive:
                context.driver.leave(context, &scope)
        self.give_back()


@cython.final
@cython.no_gc
cdef class Mapping:
    """Another process's pages, side by side. Dropping it waits for the device, unmaps them, and calls `give_back`."""

    cdef ImportedPages pages

    def __cinit__(self, BaseDevice device not None, give_back):
        self.pages = ImportedPages()
        self.pages.device, self.pages.give_back, self.pages.handles = device, give_back, []

    def __dealloc__(self):
        if self.pages is not None and self.pages.device.may_call():
            clean_ups.finish(self.pages.release)

    @property
    def base(self):
        return self.pages.base

    def add(self, int descriptor, size_t size):
        cdef BaseDevice device = self.pages.device
        cdef uint64_t handle = 0
        cdef Scope scope
        device.enter(&scope)
        cdef int code = device.context.driver.page_import(&device.context, descriptor, size, &handle)
        device.leave(&scope, code, "cuMemImportFromShareableHandle")
        self.pages.handles.append((handle, size))
        self.pages.size += size

    def map(self):
        cdef ImportedPages pages = self.pages
        cdef Context* context = &pages.device.context
        cdef Scope scope
        clean_ups.resume()
        pages.device.enter(&scope)
        cdef int code = context.driver.address_reserve(context, pages.size, &pages.base)
        for handle, size in pages.handles:
            code = code or context.driver.page_map(context, pages.base + pages.mapped, size, handle)
            pages.mapped += size if code == DRIVER_OK else 0
        code = code or context.driver.set_access(context, pages.base, pages.size, context.ordinal)
        pages.device.leave(&scope, code, "mapping another process's pages")
