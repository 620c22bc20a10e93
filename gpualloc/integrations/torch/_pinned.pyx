# distutils: language = c++
# distutils: extra_compile_args = -std=c++17
# Nothing may call the pool or Python while it holds the mutex.

from cython.operator cimport dereference, predecrement
from libc.stdint cimport uintptr_t
from libcpp.map cimport map

from gpualloc._core cimport GA_OK, GA_OUT_OF_MEMORY, Pool, ga_check
from gpualloc.engine.api cimport BlockHandle, Counters, PoolState, pool_allocate, pool_attach_stream, pool_counters
from gpualloc.engine.api cimport pool_free, pool_record_stream, pool_reset_peaks, pool_trim
from gpualloc.integrations.torch._failures cimport fail, fail_with_status
from gpualloc.integrations.torch._ledger cimport Source
from gpualloc.integrations.torch._statistics cimport count, count_growth, count_reserved, forget_peaks, forget_totals
from gpualloc.integrations.torch._threads cimport load_pointer, pthread_atfork, pthread_mutex_init, pthread_mutex_lock
from gpualloc.integrations.torch._threads cimport pthread_mutex_t, pthread_mutex_unlock, store_pointer
from gpualloc.integrations.torch._types cimport DONE

from gpualloc._pools.defaults import locked
from gpualloc.integrations.torch import _pools

ctypedef map[uintptr_t, BlockHandle] Blocks

cdef Source source                  # its handle is NULL until the first request, and is read without the mutex
cdef void* declining = NULL         # not NULL once every request goes to PyTorch's allocator. Read without it too
# Blocks are allocated on a stream that never has work, so that a free waits only for the copies that were recorded.
cdef void* idle_stream
cdef list _kept = []                # the pool and that stream. A C variable keeps them to the very end of the process

cdef pthread_mutex_t mutex          # for the rest
cdef Blocks* blocks = new Blocks()  # ordered, since a copy may start in the middle of one
cdef Usage usage


cdef inline PoolState* engine() noexcept nogil:
    return <PoolState*>load_pointer(&source.handle)


cdef Outcome open_pool(int device) noexcept with gil:
    global idle_stream
    cdef Pool pool
    try:
        with locked():
            if engine() != NULL or declining != NULL:
                return DONE
            pool = _pools.open_pinned(device)
            if pool is None:
                store_pointer(&declining, &source)
                return DONE
            stream = pool.device.stream()
            _kept[:] = pool, stream
            idle_stream = <void*><uintptr_t>stream.__cuda_stream__()[1]
            ga_check(pool_attach_stream(<PoolState*>pool.handle, idle_stream, True))
            store_pointer(&source.handle, pool.handle)
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome pin(size_t nbytes, int device, void** ptr) noexcept nogil:
    cdef BlockHandle block
    cdef Outcome outcome = open_pool(device) if engine() == NULL and load_pointer(&declining) == NULL else DONE
    ptr[0] = NULL
    if outcome != DONE or nbytes == 0 or load_pointer(&declining) != NULL:
        return outcome
    cdef int status = pool_allocate(engine(), nbytes, idle_stream, &block)
    if status == GA_OUT_OF_MEMORY:  # pages come from the card's NUMA node only, and PyTorch can try the others
        return DONE
    if status != GA_OK:
        return fail_with_status(status)
    lock()
    blocks[0][<uintptr_t>block.ptr] = block
    count(&usage, nbytes, 1)
    count_growth(&usage, &source)
    unlock()
    ptr[0] = block.ptr
    return DONE


cdef BlockHandle block_around(const void* inside) noexcept nogil:
    """Under the mutex. One with no address if there is none."""
    cdef BlockHandle block = BlockHandle(NULL, 0, 0)
    above = blocks.upper_bound(<uintptr_t>inside)
    if above != blocks.begin():
        block = dereference(predecrement(above)).second
    return block if <uintptr_t>inside - <uintptr_t>block.ptr < block.nbytes else BlockHandle(NULL, 0, 0)


cdef BlockHandle look_up(const void* inside) noexcept nogil:
    lock()
    cdef BlockHandle block = block_around(inside)
    unlock()
    return block


cdef void unpin(void* ptr) noexcept nogil:
    lock()
    cdef BlockHandle block = block_around(ptr)
    if block.ptr != NULL:
        blocks.erase(<uintptr_t>block.ptr)
        count(&usage, block.nbytes, -1)
    unlock()
    if block.ptr != NULL:
        pool_free(engine(), &block)     # a destructor cannot raise, and PyTorch meets the failure at its next call


cdef void* find_pinned(const void* inside) noexcept nogil:
    return look_up(inside).ptr


cdef Outcome record_pinned(void* ptr, void* stream) noexcept nogil:
    cdef BlockHandle block = look_up(ptr)
    cdef int status = pool_record_stream(engine(), &block, stream) if block.ptr != NULL else GA_OK
    return DONE if status == GA_OK else fail_with_status(status)


cdef Outcome share_pinned(int device) noexcept with gil:
    try:
        with locked():
            store_pointer(&declining, &source)
            if engine() != NULL:
                _kept[0].grant_access(_pools.resolve_device(device))
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome trim_pinned() noexcept nogil:
    cdef size_t released
    cdef int status = pool_trim(engine(), 0, &released) if engine() != NULL else GA_OK
    return DONE if status == GA_OK else fail_with_status(status)


cdef void pinned_usage(Usage* out) noexcept nogil:
    cdef Counters counters
    cdef bint has_pool = engine() != NULL and pool_counters(engine(), &counters) == GA_OK
    lock()
    if has_pool:
        count_growth(&usage, &source)
        count_reserved(&usage, &counters)
    out[0] = usage
    unlock()


cdef void reset_pinned(cbool peaks) noexcept nogil:
    if engine() == NULL:
        return
    if peaks:
        pool_reset_peaks(engine())
    lock()
    count_growth(&usage, &source)
    if peaks:
        forget_peaks(&usage)
    else:
        forget_totals(&usage)
    unlock()


cdef void lock() noexcept nogil:
    pthread_mutex_lock(&mutex)


cdef void unlock() noexcept nogil:
    pthread_mutex_unlock(&mutex)


pthread_mutex_init(&mutex, NULL)
pthread_atfork(lock, unlock, unlock)    # a DataLoader forks its workers while another's thread pins
