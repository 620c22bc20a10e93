# What the hooks know of each device. Nothing may call a pool or Python while it holds a ledger's lock.

cdef enum:
    MAX_DEVICES = 128               # PyTorch's device index is a signed byte

ctypedef ordered_map[uintptr_t, uintptr_t] Segments     # end to start, so `upper_bound` finds an address's segment

cdef struct Source:                 # a pool that PyTorch has drawn on, at hand without the GIL. Never freed
    PyObject* pool
    ga_pool* handle
    bint is_uncached                # each free then goes on to the driver
    Source* older
    int awaits_returns              # see engine/returns.pxd. Atomic, and a lost update only puts those off
    size_t seen_reserved, seen_moves, seen_departures   # the pool's counters at the last look, under the ledger's lock
    Segments* departed              # its pages that were then off the card; NULL if none were

cdef struct Entry:
    BlockHandle block
    Source* source
    void* stream
    uint64_t space
    bint is_recorded                # on another stream than its own
    bint is_noted                   # the history may have its stack, even after it has been switched off

cdef struct Ledger:                 # never freed, because PyTorch frees tensors from its static destructors
    int device
    Ledger* older
    Source* source                  # the one in use; NULL once it may have been replaced. Read without the lock
    Source* newest_source           # NULL until PyTorch first needs one. Read without the lock
    pthread_mutex_t mutex           # for the rest
    unordered_map[uintptr_t, Entry]* entries        # PyTorch frees by address alone
    unordered_map[uintptr_t, uintptr_t]* attached   # stream to source
    Usage usage
    size_t cap, charged             # see cap.pyx. The cap is SIZE_MAX if there is none
    size_t set_aside                # of the charge: at least the free ranges of private pools. Their reuse is not seen
    size_t outside                  # of the charge: what PyTorch's own allocator has reserved

cdef Ledger* ledgers[MAX_DEVICES]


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


cdef Ledger storage[MAX_DEVICES]
cdef Ledger* newest = NULL
cdef pthread_mutex_t opening
cdef list _kept = _pools.pools_used     # a C variable keeps them to the very end of the process, as tensors may need


cdef Ledger* open_ledger(int device) noexcept nogil:
    cdef Ledger* ledger = &storage[device]
    pthread_mutex_lock(&opening)
    if ledgers[device] == NULL:
        ledger.device, ledger.older, ledger.cap = device, newest, SIZE_MAX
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
            source[0] = source_for(ledger, _pools.pool_of(ledger.device))
            set_cap(ledger, _pools.cap_of(ledger.device) if _pools.fraction_of(ledger.device) < 1 else SIZE_MAX)
            store_pointer(&ledger.source, source[0])
    except BaseException as error:
        return fail(error)
    return DONE


cdef void set_cap(Ledger* ledger, size_t cap) noexcept nogil:
    lock_ledger(ledger)
    ledger.cap = cap
    unlock_ledger(ledger)


cdef Source* source_for(Ledger* ledger, Pool pool) except NULL:
    cdef bint is_uncached = pool is _pools.uncached.get(ledger.device)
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
