# What the hooks know of each device. Nothing may call a pool or Python while it holds the ledger's lock.

from cpython.ref cimport PyObject

from gpualloc._core cimport ga_pool
from gpualloc.integrations.torch._types cimport Outcome, Usage

cdef enum:
    MAX_DEVICES = 128               # PyTorch's device index is a signed byte

cdef struct Source:                 # the pool that PyTorch draws on, at hand without the GIL
    PyObject* pool                  # NULL until PyTorch first needs it
    ga_pool* handle                 # also NULL once it may have been replaced
    bint is_uncached                # each free then goes on to the driver

cdef Source sources[MAX_DEVICES]
cdef Usage usages[MAX_DEVICES]

cdef void lock_ledger() noexcept nogil
cdef void unlock_ledger() noexcept nogil
cdef Outcome find_source(int device, Source* source) noexcept with gil


cdef inline bint is_device(int device) noexcept nogil:
    return 0 <= device < MAX_DEVICES


cdef inline Source source_of(int device) noexcept nogil:
    lock_ledger()
    cdef Source source = sources[device]
    unlock_ledger()
    return source
