# cython: auto_pickle=False
"""The pages under a range of memory: exported by the process that owns it, and mapped by another."""

cimport cython
from libc.stdint cimport uint64_t

from gpualloc._driver cimport Context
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
@cython.no_gc                       # or the collector could close the loan's socket while the pages are still mapped
cdef class Mapping:
    """Another process's pages, side by side. Dropping it waits for the device, unmaps them, and calls `give_back`."""

    cdef BaseDevice device
    cdef object give_back           # None once it has been called
    cdef list handles               # (handle, size) of each page
    cdef readonly uintptr_t base
    cdef size_t size, mapped

    def __cinit__(self, BaseDevice device not None, give_back):
        self.device, self.give_back, self.handles = device, give_back, []

    def __del__(self):
        if self.give_back is not None and self.device.may_call():
            clean_ups.finish(self._release)     # if that fails, this lives on until it is tried again

    def _release(self):
        if not self.device.may_call():
            return
        if self.device.context.driver.is_alive(&self.device.context):
            if self.mapped > 0:
                self.device.synchronize()
            with self.device.entered():
                self.release_pages()
        else:                       # pages outlive their context
            self.release_pages()
        give_back, self.give_back = self.give_back, None
        give_back()

    cdef int release_pages(self) except -1:
        cdef Context* context = &self.device.context
        if self.mapped > 0:
            check_driver(context.driver.page_unmap(context, self.base, self.mapped), "cuMemUnmap")
            self.mapped = 0
        while self.handles:
            check_driver(context.driver.page_release(context, self.handles[-1][0]), "cuMemRelease")
            self.handles.pop()
        if self.base != 0:
            check_driver(context.driver.address_free(context, self.base, self.size), "cuMemAddressFree")
            self.base = 0
        return 0

    def add(self, int descriptor, size_t size):
        cdef uint64_t handle = 0
        with self.device.entered():
            code = self.device.context.driver.page_import(&self.device.context, descriptor, size, &handle)
        check_driver(code, "cuMemImportFromShareableHandle")
        self.handles.append((handle, size))
        self.size += size

    def map(self):
        cdef Context* context = &self.device.context
        clean_ups.resume()
        with self.device.entered():
            check_driver(context.driver.address_reserve(context, self.size, &self.base), "cuMemAddressReserve")
            for handle, size in self.handles:
                check_driver(context.driver.page_map(context, self.base + self.mapped, size, handle), "cuMemMap")
                self.mapped += size
            check_driver(context.driver.set_access(context, self.base, self.size, context.ordinal), "cuMemSetAccess")
