# What the hooks know of each device. Nothing may call a pool or Python while it holds a ledger's lock.

from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t, uintptr_t
from libcpp.unordered_map cimport unordered_map

from gpualloc._core cimport ga_pool
from gpualloc.engine.api cimport BlockHandle
from gpualloc.integrations.torch._threads cimport load_pointer, pthread_mutex_lock, pthread_mutex_t
from gpualloc.integrations.torch._threads cimport pthread_mutex_unlock
from gpualloc.integrations.torch._types cimport DONE, Outcome, Usage

cdef enum:
    MAX_DEVICES = 128               # PyTorch's device index is a signed byte

cdef struct Source:                 # a pool that PyTorch has drawn on, at hand without the GIL. Never freed
    PyObject* pool
    ga_pool* handle
    bint is_uncached                # each free then goes on to the driver
    Source* older
    int awaits_returns              # see engine/returns.pxd. Atomic, and a lost update only puts those off
    size_t seen_reserved, seen_moves    # the pool's counters at the last look, under the ledger's lock

cdef struct Entry:
    BlockHandle block
    Source* source
    void* stream
    uint64_t space
    bint is_recorded                # on another stream than its own

cdef struct Ledger:                 # never freed, because PyTorch frees tensors from its static destructors
    int device
    Ledger* older
    Source* source                  # the one in use; NULL once it may have been replaced. Read without the lock
    Source* newest_source           # NULL until PyTorch first needs one. Read without the lock
    pthread_mutex_t mutex           # for the rest
    unordered_map[uintptr_t, Entry]* entries        # PyTorch frees by address alone
    unordered_map[uintptr_t, uintptr_t]* attached   # stream to source
    Usage usage

cdef Ledger* ledgers[MAX_DEVICES]

cdef Ledger* open_ledger(int device) noexcept nogil
cdef Ledger* newest_ledger() noexcept nogil
cdef void forget_sources() noexcept nogil
cdef Outcome find_source(Ledger* ledger, Source** source) noexcept with gil
cdef Source* source_holding(Ledger* ledger, uint64_t space) noexcept nogil      # NULL unless that is a private space


cdef inline bint is_device(int device) noexcept nogil:
    return 0 <= device < MAX_DEVICES


cdef inline Ledger* ledger_of(int device) noexcept nogil:
    cdef Ledger* ledger = <Ledger*>load_pointer(&ledgers[device])
    return ledger if ledger != NULL else open_ledger(device)


cdef inline Source* source_of(Ledger* ledger) noexcept nogil:
    return <Source*>load_pointer(&ledger.source)


cdef inline Outcome choose_source(Ledger* ledger, uint64_t space, Source** source) noexcept nogil:
    """A private space stays in its pool, even if that is no longer the one in use."""
    source[0] = source_holding(ledger, space) if space != 0 else NULL
    if source[0] == NULL:
        source[0] = source_of(ledger)
    return DONE if source[0] != NULL else find_source(ledger, source)


cdef inline Source* newest_source(Ledger* ledger) noexcept nogil:
    return <Source*>load_pointer(&ledger.newest_source)


cdef inline void lock_ledger(Ledger* ledger) noexcept nogil:
    pthread_mutex_lock(&ledger.mutex)


cdef inline void unlock_ledger(Ledger* ledger) noexcept nogil:
    pthread_mutex_unlock(&ledger.mutex)
