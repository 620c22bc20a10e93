# distutils: language = c++
# distutils: extra_compile_args = -std=c++17

from cpython.mem cimport PyMem_RawCalloc

from gpualloc._core cimport Pool
from gpualloc.engine.api cimport PoolState, private_owners
from gpualloc.integrations.torch._failures cimport fail
from gpualloc.integrations.torch._threads cimport pthread_atfork, pthread_mutex_init, store_pointer

from gpualloc._pools.defaults import locked, on_replacement
from gpualloc.integrations.torch._pools import pool_of, pools_used, uncached

cdef Ledger storage[MAX_DEVICES]
cdef Ledger* newest = NULL
cdef pthread_mutex_t opening
cdef list _kept = pools_used        # a C variable keeps them to the very end of the process, as tensors may need


cdef Ledger* open_ledger(int device) noexcept nogil:
    cdef Ledger* ledger = &storage[device]
    pthread_mutex_lock(&opening)
    if ledgers[device] == NULL:
        ledger.device, ledger.older = device, newest
        ledger.entries = new unordered_map[uintptr_t, Entry]()
        ledger.attached = new unordered_map[uintptr_t, uintptr_t]()
        pthread_mutex_init(&ledger.mutex, NULL)
        store_pointer(&newest, ledger)
        store_pointer(&ledgers[device], ledger)
    pthread_mutex_unlock(&opening)
    return ledger


cdef Ledger* newest_ledger() noexcept nogil:
    return <Ledger*>load_pointer(&newest)


cdef Outcome find_source(Ledger* ledger, Source** source) noexcept with gil:
    try:
        with locked():              # so that a replacement comes wholly before or after
            source[0] = source_for(ledger, pool_of(ledger.device))
            store_pointer(&ledger.source, source[0])
    except BaseException as error:
        return fail(error)
    return DONE


cdef Source* source_for(Ledger* ledger, Pool pool) except NULL:
    cdef bint is_uncached = pool is uncached.get(ledger.device)
    cdef Source* source = ledger.newest_source
    while source != NULL and source.pool != <PyObject*>pool:
        source = source.older
    if source == NULL:
        source = <Source*>PyMem_RawCalloc(1, sizeof(Source))
        if source == NULL:
            raise MemoryError
        source.pool, source.handle, source.is_uncached = <PyObject*>pool, pool.handle, is_uncached
        source.older = ledger.newest_source
        store_pointer(&ledger.newest_source, source)
    return source


cdef Source* source_holding(Ledger* ledger, uint64_t space) noexcept nogil:
    cdef Source* source = newest_source(ledger)
    while source != NULL and private_owners(<PoolState*>source.handle, space) == 0:
        source = source.older
    return source


cdef void forget_sources() noexcept nogil:
    cdef Ledger* ledger = newest_ledger()
    while ledger != NULL:
        store_pointer(&ledger.source, NULL)
        ledger = ledger.older


cdef void lock_all() noexcept nogil:
    pthread_mutex_lock(&opening)
    cdef Ledger* ledger = newest
    while ledger != NULL:
        lock_ledger(ledger)
        ledger = ledger.older


cdef void unlock_all() noexcept nogil:
    cdef Ledger* ledger = newest
    while ledger != NULL:
        unlock_ledger(ledger)
        ledger = ledger.older
    pthread_mutex_unlock(&opening)


pthread_mutex_init(&opening, NULL)
pthread_atfork(lock_all, unlock_all, unlock_all)
on_replacement(lambda: forget_sources())
