# distutils: language = c++
# distutils: extra_compile_args = -std=c++17
# Asking about a device that PyTorch has not used must not create a context there.

from libc.stdint cimport int64_t

from gpualloc._core cimport GA_OK
from gpualloc.engine.api cimport Counters, PoolState, pool_counters
from gpualloc.integrations.torch._failures cimport fail, refuse_device
from gpualloc.integrations.torch._ledger cimport Ledger, Source, find_source, is_device, ledger_of, lock_ledger
from gpualloc.integrations.torch._ledger cimport newest_source, source_of, unlock_ledger
from gpualloc.integrations.torch._types cimport ANY_SIZE, DONE, FAILED, SIZE_CLASSES, Tally

from gpualloc.integrations.torch._pools import pool_of


cdef void count_all_growth(Ledger* ledger) noexcept nogil:
    cdef Source* source = newest_source(ledger)
    lock_ledger(ledger)
    while source != NULL:
        count_growth(&ledger.usage, source)
        source = source.older
    unlock_ledger(ledger)


cdef Outcome usage(int device, Usage* out) noexcept nogil:
    if not is_device(device):
        return refuse_device()
    cdef Counters counters
    cdef Ledger* ledger = ledger_of(device)
    cdef Source* source = source_of(ledger)
    if source == NULL and newest_source(ledger) != NULL and find_source(ledger, &source) != DONE:
        return FAILED
    if source != NULL and source.is_uncached:
        source = newest_source(ledger)
        while source != NULL and source.is_uncached:
            source = source.older
    cdef bint has_pool = source != NULL and pool_counters(<PoolState*>source.handle, &counters) == GA_OK
    cdef Usage* own = &ledger.usage
    count_all_growth(ledger)
    lock_ledger(ledger)
    if has_pool:
        count_reserved(own, &counters)
    out[0] = own[0]
    unlock_ledger(ledger)
    return DONE


cdef void count_reserved(Usage* own, const Counters* pool) noexcept nogil:
    """Leaves out the other libraries' live bytes, since callers take reserved less allocated to be available."""
    cdef Tally* tensors = &own.bytes[<int>ANY_SIZE]
    cdef int64_t others = <int64_t>pool.live_bytes - tensors.current
    own.reserved = max(<int64_t>pool.reserved_bytes - others, 0)   # the others' bytes may be asleep
    # What the others held at the pool's peak is not known, so the present figure stands in for it.
    own.peak_reserved = max(own.peak_reserved, <int64_t>pool.peak_reserved_bytes - others, tensors.peak)


cdef void forget_totals(Usage* own) noexcept nogil:
    own.retries = own.failures = own.growths = own.shrinkages = own.grown_bytes = own.shrunk_bytes = 0
    for size in range(<int>SIZE_CLASSES):
        own.blocks[size].allocated = own.blocks[size].freed = own.bytes[size].allocated = own.bytes[size].freed = 0


cdef void forget_peaks(Usage* own) noexcept nogil:
    for size in range(<int>SIZE_CLASSES):
        own.blocks[size].peak = own.blocks[size].current
        own.bytes[size].peak = own.bytes[size].current
    own.peak_reserved = 0


cdef Outcome reset_totals(int device) noexcept nogil:
    if not is_device(device):
        return refuse_device()
    cdef Ledger* ledger = ledger_of(device)
    count_all_growth(ledger)
    lock_ledger(ledger)
    forget_totals(&ledger.usage)
    unlock_ledger(ledger)
    return DONE


cdef Outcome reset_peaks(int device) noexcept with gil:
    if not is_device(device):
        return refuse_device()
    cdef Ledger* ledger = ledger_of(device)
    lock_ledger(ledger)
    forget_peaks(&ledger.usage)
    unlock_ledger(ledger)
    try:
        if newest_source(ledger) != NULL:
            pool_of(device).reset_peaks()
    except BaseException as error:
        return fail(error)
    return DONE
