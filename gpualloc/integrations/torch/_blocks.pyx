# distutils: language = c++
# distutils: extra_compile_args = -std=c++17

from cython.operator cimport dereference
from libc.stdint cimport uintptr_t
from libcpp.unordered_map cimport unordered_map

from gpualloc._core cimport GA_CORRUPTED, GA_OK, GA_OUT_OF_MEMORY, ga_block, ga_check, ga_pool, ga_pool_attach_stream
from gpualloc._core cimport ga_pool_free, ga_pool_reclaim, ga_pool_record_stream
from gpualloc._objects.retry cimport Request, attempt, retry
from gpualloc.engine.api cimport BlockHandle, PoolState, pool_trim
from gpualloc.integrations.torch._failures cimport fail, fail_with_status, refuse_device
from gpualloc.integrations.torch._ledger cimport Source, find_source, is_device, lock_ledger, source_of, unlock_ledger
from gpualloc.integrations.torch._ledger cimport usages
from gpualloc.integrations.torch._statistics cimport count
from gpualloc.integrations.torch._types cimport DONE

cdef struct Entry:
    ga_block block
    ga_pool* pool
    int device
    bint is_uncached

# Under the ledger's lock. They are never destroyed, because PyTorch frees tensors from its static destructors.
cdef unordered_map[uintptr_t, Entry]* entries = new unordered_map[uintptr_t, Entry]()  # PyTorch frees by address alone
cdef unordered_map[uintptr_t, uintptr_t]* attached = new unordered_map[uintptr_t, uintptr_t]()  # stream to pool


cdef Outcome allocate(size_t nbytes, int device, Stream stream, uint64_t space, void** ptr) noexcept nogil:
    cdef Entry entry
    cdef Source source
    cdef Outcome outcome
    ptr[0] = NULL
    if nbytes == 0:
        return DONE
    if not is_device(device):
        return refuse_device()
    source = source_of(device)
    if source.handle == NULL:
        outcome = find_source(device, &source)
        if outcome != DONE:
            return outcome
    attach_if_immortal(source.handle, stream)
    cdef Request request = Request(
        <PoolState*>source.handle, NULL, space, nbytes, stream.handle, <BlockHandle*>&entry.block, 0
    )
    cdef int status = attempt(&request)
    if status != GA_OK:
        outcome = recover(&request, status, source, device)
        if outcome != DONE:
            return outcome
    entry.pool = source.handle
    entry.device = device
    entry.is_uncached = source.is_uncached
    ptr[0] = entry.block.ptr
    lock_ledger()
    entries[0][<uintptr_t>entry.block.ptr] = entry
    count(&usages[device], nbytes, 1)
    unlock_ledger()
    return DONE


cdef size_t free(void* ptr, int* device) noexcept nogil:
    cdef Entry entry
    cdef size_t nbytes = 0, released
    lock_ledger()
    found = entries.find(<uintptr_t>ptr)
    if found != entries.end():
        entry = dereference(found).second
        entries.erase(found)
        nbytes = entry.block.nbytes
        count(&usages[entry.device], nbytes, -1)
    unlock_ledger()
    if nbytes != 0:
        device[0] = entry.device
        # A destructor cannot raise. Any other failure is the device's, and PyTorch meets it at its next call.
        if ga_pool_free(entry.pool, &entry.block) == GA_CORRUPTED:
            report_corruption()
        if entry.is_uncached:
            pool_trim(<PoolState*>entry.pool, 0, &released)
    return nbytes


cdef Outcome record_stream(void* ptr, Stream stream) noexcept nogil:
    cdef Entry entry
    entry.pool = NULL
    lock_ledger()
    found = entries.find(<uintptr_t>ptr)
    if found != entries.end():
        entry = dereference(found).second
    unlock_ledger()
    if entry.pool == NULL:  # an empty tensor, or one over another library's memory
        return DONE
    attach_if_immortal(entry.pool, stream)
    status = ga_pool_record_stream(entry.pool, &entry.block, stream.handle)
    return DONE if status == GA_OK else fail_with_status(status)


cdef inline void attach_if_immortal(ga_pool* pool, Stream stream) noexcept nogil:
    """Spares each free an event. It fails while the stream captures, and is then tried again at the next call."""
    if not stream.immortal:
        return
    lock_ledger()
    cdef bint known = attached[0][<uintptr_t>stream.handle] == <uintptr_t>pool
    unlock_ledger()
    if not known and ga_pool_attach_stream(pool, stream.handle) == GA_OK:
        lock_ledger()
        attached[0][<uintptr_t>stream.handle] = <uintptr_t>pool
        unlock_ledger()


cdef int reclaim(pool, size_t nbytes) except -1:
    return ga_pool_reclaim(pool, nbytes)


cdef Outcome recover(Request* request, int status, Source source, int device) noexcept with gil:
    try:
        status = retry(request, status, reclaim, <object>source.pool)
        lock_ledger()
        usages[device].retries += request.retries
        usages[device].failures += status == GA_OUT_OF_MEMORY
        unlock_ledger()
        ga_check(status)
    except BaseException as error:
        return fail(error)
    return DONE


cdef void report_corruption() noexcept with gil:
    ga_check(GA_CORRUPTED)  # goes to sys.unraisablehook
