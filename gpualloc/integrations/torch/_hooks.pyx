# distutils: language = c++
# distutils: extra_compile_args = -std=c++17
"""Serves PyTorch's allocator calls from the default pools, and counts PyTorch's share of them."""

from cpython.exc cimport PyErr_SetInterrupt
from cpython.ref cimport PyObject
from cython.operator cimport dereference
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libcpp cimport bool as cbool
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map

from gpualloc._core cimport (
    GA_CORRUPTED, GA_OK, GA_OUT_OF_MEMORY, Pool, ga_block, ga_check, ga_pool, ga_pool_allocate, ga_pool_attach_stream,
    ga_pool_free, ga_pool_reclaim, ga_pool_record_stream,
)
from gpualloc.engine.api cimport BlockHandle, Counters, PoolState, last_failure, pool_allocate_in_arena, pool_counters
from gpualloc.engine.api cimport pool_grant_peer

from gpualloc._pools.defaults import default_pool, on_replacement
from gpualloc._base.errors import OutOfMemoryError
from gpualloc._base.sizes import parse_size
from gpualloc.devices import mem_info
from gpualloc.integrations import _settings


cdef extern from "integrations/torch/hooks.h" namespace "gpualloc" nogil:
    enum Outcome:
        DONE
        OUT_OF_MEMORY
        FAILED

    enum SizeClass:
        ANY_SIZE
        SMALL
        LARGE
        SIZE_CLASSES

    struct Tally:
        int64_t current, peak, allocated, freed

    struct Usage:
        Tally blocks[3]
        Tally bytes[3]
        int64_t retries, failures, reserved, peak_reserved

    struct Stream:
        void* handle
        cbool immortal

    struct Hooks:
        Outcome (*allocate)(size_t, int, Stream, uint64_t, void**) noexcept nogil
        size_t (*free)(void*, int*) noexcept nogil
        Outcome (*record_stream)(void*, Stream) noexcept nogil
        Outcome (*usage)(int, Usage*) noexcept nogil
        Outcome (*reset_totals)(int) noexcept nogil
        Outcome (*reset_peaks)(int) noexcept nogil
        Outcome (*trim)() noexcept nogil
        Outcome (*largest_allocatable)(int, size_t*) noexcept nogil
        Outcome (*get_fraction)(int, double*) noexcept nogil
        Outcome (*set_fraction)(int, double) noexcept nogil
        Outcome (*grant_peer)(int, int) noexcept nogil
        const char* (*message)() noexcept nogil


cdef extern from "integrations/torch/plain.h" namespace "gpualloc::plain" nogil:
    const Hooks* plain_hooks "gpualloc::plain::hooks"
    # Only their addresses are taken, so their parameters are left out.
    void plain_allocate "gpualloc::plain::allocate"()
    void plain_release "gpualloc::plain::release"()
    void plain_record_stream "gpualloc::plain::record_stream"()
    void plain_trim "gpualloc::plain::trim"()
    void plain_set_fraction "gpualloc::plain::set_fraction"()
    void plain_begin_capture "gpualloc::plain::begin_capture"()
    void plain_end_capture "gpualloc::plain::end_capture"()


cdef extern from * nogil:
    """
    #include <pthread.h>
    #include <string>

    static thread_local std::string thread_message;
    static pthread_mutex_t ledger_mutex = PTHREAD_MUTEX_INITIALIZER;
    static void lock_ledger() { pthread_mutex_lock(&ledger_mutex); }
    static void unlock_ledger() { pthread_mutex_unlock(&ledger_mutex); }
    static void hold_ledger_across_fork() { pthread_atfork(lock_ledger, unlock_ledger, unlock_ledger); }
    """
    string thread_message
    void lock_ledger()
    void unlock_ledger()
    void hold_ledger_across_fork()


cdef enum:
    MAX_DEVICES = 128               # PyTorch's device index is a signed byte
    LARGEST_SMALL_BLOCK = 1 << 20   # where PyTorch's statistics divide small from large

cdef struct Source:                 # a device's default pool
    PyObject* pool                  # NULL until PyTorch first needs it
    ga_pool* handle                 # also NULL once it may have been replaced

cdef struct Entry:
    ga_block block
    ga_pool* pool
    int device

# The ledger. Its lock is a leaf: nothing under it calls a pool or Python. The maps are never destroyed, because
# PyTorch frees tensors from its static destructors.
cdef Source sources[MAX_DEVICES]
cdef Usage usages[MAX_DEVICES]
cdef unordered_map[uintptr_t, Entry]* entries = new unordered_map[uintptr_t, Entry]()  # PyTorch frees by address alone
cdef unordered_map[uintptr_t, uintptr_t]* attached = new unordered_map[uintptr_t, uintptr_t]()  # stream to pool

cdef list pools_used = []           # keeps them alive, as a C variable does to the very end of the process
cdef set peers = set()              # (device, peer): PyTorch asks once, but a device's pool may be replaced


# The hot path.

cdef Outcome allocate(size_t nbytes, int device, Stream stream, uint64_t arena, void** ptr) noexcept nogil:
    cdef Entry entry
    cdef Source source
    cdef Outcome outcome
    cdef int status
    ptr[0] = NULL
    if nbytes == 0:
        return DONE
    source = source_of(device)
    if source.handle == NULL:
        outcome = find_source(device, &source)
        if outcome != DONE:
            return outcome
    attach_if_immortal(source.handle, stream)
    status = try_allocate(source.handle, nbytes, stream.handle, arena, &entry.block)
    if status != GA_OK:
        outcome = recover(status, source, nbytes, device, stream.handle, arena, &entry.block)
        if outcome != DONE:
            return outcome
    entry.pool = source.handle
    entry.device = device
    ptr[0] = entry.block.ptr
    lock_ledger()
    entries[0][<uintptr_t>entry.block.ptr] = entry
    count(&usages[device], nbytes, 1)
    unlock_ledger()
    return DONE


cdef size_t free(void* ptr, int* device) noexcept nogil:
    cdef Entry entry
    cdef size_t nbytes = 0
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


cdef inline Source source_of(int device) noexcept nogil:
    cdef Source source = Source(NULL, NULL)
    if 0 <= device < MAX_DEVICES:
        lock_ledger()
        source = sources[device]
        unlock_ledger()
    return source


cdef inline int try_allocate(ga_pool* pool, size_t nbytes, void* stream, uint64_t arena, ga_block* out) noexcept nogil:
    if arena != 0:
        return pool_allocate_in_arena(<PoolState*>pool, nbytes, stream, arena, <BlockHandle*>out)
    return ga_pool_allocate(pool, nbytes, stream, out)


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


cdef inline void count(Usage* usage, size_t nbytes, int sign) noexcept nogil:
    cdef int size = SMALL if nbytes <= <size_t>LARGEST_SMALL_BLOCK else LARGE
    add(&usage.blocks[<int>ANY_SIZE], sign)
    add(&usage.blocks[size], sign)
    add(&usage.bytes[<int>ANY_SIZE], sign * <int64_t>nbytes)
    add(&usage.bytes[size], sign * <int64_t>nbytes)


cdef inline void add(Tally* tally, int64_t change) noexcept nogil:
    tally.current += change
    if change > 0:
        tally.allocated += change
        tally.peak = max(tally.peak, tally.current)
    else:
        tally.freed -= change


# A device's first use, and failures.

cdef Pool pool_of(int device):
    if not 0 <= device < MAX_DEVICES:
        raise ValueError(f"there is no GPU {device}")
    cdef Pool pool = default_pool(device)
    if pool not in pools_used:
        pools_used.append(pool)
    for owner, peer in list(peers):
        if owner == device:
            grant(pool, peer)
    lock_ledger()
    sources[device] = Source(<PyObject*>pool, pool.handle)
    unlock_ledger()
    return pool


cdef int grant(Pool pool, int peer) except -1:
    with nogil:
        status = pool_grant_peer(<PoolState*>pool.handle, peer)
    return ga_check(status)


def _forget_sources():
    lock_ledger()
    for device in range(MAX_DEVICES):
        sources[device].handle = NULL
    unlock_ledger()


cdef Outcome find_source(int device, Source* source) noexcept with gil:
    try:
        pool = pool_of(device)
        source[0] = Source(<PyObject*>pool, pool.handle)
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome recover(int status, Source source, size_t nbytes, int device, void* stream, uint64_t arena,
                     ga_block* out) noexcept with gil:
    cdef bint worth_retrying = True
    cdef int retries = 0
    try:
        # The last try also makes this request the one that `ga_check` describes, whatever the callback allocated.
        while status == GA_OUT_OF_MEMORY and worth_retrying and last_failure().can_reclaim:
            worth_retrying = ga_pool_reclaim(<Pool>source.pool, nbytes)
            retries += 1
            with nogil:
                status = try_allocate(source.handle, nbytes, stream, arena, out)
        lock_ledger()
        usages[device].retries += retries
        usages[device].failures += status == GA_OUT_OF_MEMORY
        unlock_ledger()
        ga_check(status)
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome fail_with_status(int status) noexcept with gil:
    try:
        ga_check(status)
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome fail(BaseException error) noexcept:
    """Keeps the error's text, which is all of it that can pass through PyTorch."""
    cdef bint out_of_memory = isinstance(error, OutOfMemoryError)
    # Libraries that shrink their batches look for PyTorch's own first words.
    text = f"CUDA out of memory. {error}" if out_of_memory else f"gpualloc: {type(error).__name__}: {error}"
    thread_message.assign(<bytes>text.encode(errors="replace"))
    if isinstance(error, KeyboardInterrupt):
        PyErr_SetInterrupt()
    return OUT_OF_MEMORY if out_of_memory else FAILED


cdef const char* message() noexcept nogil:
    return thread_message.c_str()


cdef void report_corruption() noexcept with gil:
    ga_check(GA_CORRUPTED)  # goes to sys.unraisablehook


# Statistics and limits. Asking about a device that PyTorch has not used must not create a context there.

cdef Outcome usage(int device, Usage* out) noexcept nogil:
    if not 0 <= device < MAX_DEVICES:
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
    if not 0 <= device < MAX_DEVICES:
        return refuse_device()
    cdef Usage* own = &usages[device]
    lock_ledger()
    own.retries = own.failures = 0
    for size in range(<int>SIZE_CLASSES):
        own.blocks[size].allocated = own.blocks[size].freed = own.bytes[size].allocated = own.bytes[size].freed = 0
    unlock_ledger()
    return DONE


cdef Outcome reset_peaks(int device) noexcept with gil:
    if not 0 <= device < MAX_DEVICES:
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


cdef Outcome refuse_device() noexcept nogil:
    thread_message.assign(<const char*>b"gpualloc: invalid device index")
    return FAILED


cdef Outcome trim() noexcept with gil:
    try:
        for pool in pools_used:
            if pool._is_usable():
                pool.trim()
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome largest_allocatable(int device, size_t* nbytes) noexcept with gil:
    try:
        nbytes[0] = pool_of(device).largest_allocatable()
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome get_fraction(int device, double* fraction) noexcept with gil:
    try:
        pool = pool_of(device)
        fraction[0] = 1 if pool.limit is None else min(pool.limit / mem_info(pool.device).total, 1)
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome set_fraction(int device, double fraction) noexcept with gil:
    """Sets the pool's limit, but never above the one that the program was started with."""
    try:
        pool = pool_of(device)
        total = mem_info(pool.device).total
        ceiling = _settings.current().limit
        pool.limit = min(int(fraction * total), total if ceiling is None else parse_size(ceiling, "limit", total))
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome grant_peer(int device, int peer) noexcept with gil:
    try:
        grant(pool_of(device), peer)
        peers.add((device, peer))
    except BaseException as error:
        return fail(error)
    return DONE


cdef Hooks table
table.allocate = allocate
table.free = free
table.record_stream = record_stream
table.usage = usage
table.reset_totals = reset_totals
table.reset_peaks = reset_peaks
table.trim = trim
table.largest_allocatable = largest_allocatable
table.get_fraction = get_fraction
table.set_fraction = set_fraction
table.grant_peer = grant_peer
table.message = message

plain_hooks = &table
on_replacement(_forget_sources)
hold_ledger_across_fork()


def table_address():
    """Of the Hooks in hooks.h."""
    return <uintptr_t>&table


def plain_addresses():
    """Of PyTorch's two plug-in functions, and of the others by the name of their setter."""
    return <uintptr_t>plain_allocate, <uintptr_t>plain_release, {
        "set_record_stream_fn": <uintptr_t>plain_record_stream,
        "set_reset_fn": <uintptr_t>plain_trim,
        "set_memory_fraction_fn": <uintptr_t>plain_set_fraction,
        "set_begin_allocate_to_pool": <uintptr_t>plain_begin_capture,
        "set_end_allocate_to_pool_fn": <uintptr_t>plain_end_capture,
    }
