# PyTorch's memory statistics.
# Asking about a device that PyTorch has not used must not create a context there.


cdef void count_all_growth(Ledger* ledger) noexcept nogil:
    cdef Source* source = newest_source(ledger)
    lock_ledger(ledger)
    while source != NULL:
        count_growth(&ledger.usage, source)
        source = source.older
    unlock_ledger(ledger)


cdef public Outcome ga_torch_usage(int device, Usage* out) noexcept nogil:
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


cdef public Outcome ga_torch_reset_totals(int device) noexcept nogil:
    if not is_device(device):
        return refuse_device()
    cdef Ledger* ledger = ledger_of(device)
    count_all_growth(ledger)
    lock_ledger(ledger)
    forget_totals(&ledger.usage)
    unlock_ledger(ledger)
    return DONE


cdef public Outcome ga_torch_reset_peaks(int device) noexcept with gil:
    if not is_device(device):
        return refuse_device()
    cdef Ledger* ledger = ledger_of(device)
    lock_ledger(ledger)
    forget_peaks(&ledger.usage)
    unlock_ledger(ledger)
    try:
        if newest_source(ledger) != NULL:
            _pools.pool_of(device).reset_peaks()
    except BaseException as error:
        return fail(error)
    return DONE

cdef enum:
    LARGEST_SMALL_BLOCK = 1 << 20   # where PyTorch's statistics divide small from large

cdef extern from * nogil:
    """
    __attribute__((no_sanitize("thread"))) static inline size_t ga_glimpse(const size_t* counter) {
        return *(const volatile size_t*)counter;
    }
    """
    size_t glimpse "ga_glimpse"(const size_t* counter)      # without its lock: a change missed now is seen next time


cdef inline void count(Usage* usage, size_t nbytes, int sign) noexcept nogil:
    cdef int size = SMALL if nbytes <= <size_t>LARGEST_SMALL_BLOCK else LARGE
    add(&usage.blocks[<int>ANY_SIZE], sign)
    add(&usage.blocks[size], sign)
    add(&usage.bytes[<int>ANY_SIZE], sign * <int64_t>nbytes)
    add(&usage.bytes[size], sign * <int64_t>nbytes)


cdef inline void count_growth(Usage* usage, Source* source) noexcept nogil:
    """Under the ledger's lock. The pool does not count its driver calls, so this counts the changes that they make."""
    cdef Counters* counters = &(<PoolState*>source.handle).counters
    cdef size_t reserved = glimpse(&counters.reserved_bytes), moves = glimpse(&counters.pages_moved)
    if reserved == source.seen_reserved and moves == source.seen_moves:
        return
    cdef int64_t change = <int64_t>reserved - <int64_t>source.seen_reserved
    usage.growths += change > 0 or moves != source.seen_moves
    usage.shrinkages += change < 0 or moves != source.seen_moves
    usage.grown_bytes += max(change, 0)
    usage.shrunk_bytes += max(-change, 0)
    source.seen_reserved, source.seen_moves = reserved, moves


cdef inline void add(Tally* tally, int64_t change) noexcept nogil:
    tally.current += change
    if change > 0:
        tally.allocated += change
        tally.peak = max(tally.peak, tally.current)
    else:
        tally.freed -= change
