# distutils: language = c++
# distutils: extra_compile_args = -std=c++17
# Asking about a device that PyTorch has not used must not create a context there.

from gpualloc._core cimport GA_OK
from gpualloc.engine.api cimport Counters, PoolState, pool_counters
from gpualloc.integrations.torch._failures cimport fail, refuse_device
from gpualloc.integrations.torch._ledger cimport Source, find_source, is_device, lock_ledger, source_of, unlock_ledger
from gpualloc.integrations.torch._ledger cimport usages
from gpualloc.integrations.torch._types cimport DONE, FAILED, SIZE_CLASSES

from gpualloc.integrations.torch._pools import pool_of


cdef Outcome usage(int device, Usage* out) noexcept nogil:
    if not is_device(device):
        return refuse_device()
    cdef Counters counters
    cdef Source source = source_of(device)
    if source.pool != NULL and source.handle == NULL and find_source(device, &source) != DONE:
        return FAILED
    lock_ledger()
    out[0] = usages[device]
    unlock_ledger()
    if source.handle != NULL and pool_counters(<PoolState*>source.handle, &counters) == GA_OK:
        out.reserved = counters.reserved_bytes
        out.peak_reserved = counters.peak_reserved_bytes
    return DONE


cdef Outcome reset_totals(int device) noexcept nogil:
    if not is_device(device):
        return refuse_device()
    cdef Usage* own = &usages[device]
    lock_ledger()
    own.retries = own.failures = 0
    for size in range(<int>SIZE_CLASSES):
        own.blocks[size].allocated = own.blocks[size].freed = own.bytes[size].allocated = own.bytes[size].freed = 0
    unlock_ledger()
    return DONE


cdef Outcome reset_peaks(int device) noexcept with gil:
    if not is_device(device):
        return refuse_device()
    cdef Usage* own = &usages[device]
    lock_ledger()
    for size in range(<int>SIZE_CLASSES):
        own.blocks[size].peak = own.blocks[size].current
        own.bytes[size].peak = own.bytes[size].current
    unlock_ledger()
    try:
        if source_of(device).pool != NULL:
            pool_of(device).reset_peaks()
    except BaseException as error:
        return fail(error)
    return DONE
