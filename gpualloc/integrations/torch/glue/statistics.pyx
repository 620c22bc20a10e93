# PyTorch's memory statistics.
# Asking about a device that PyTorch has not used must not create a context there.


cdef void count_shortage(Ledger* ledger, int retries, bint has_failed) noexcept nogil:
    lock_ledger(ledger)
    ledger.usage.retries += retries
    ledger.usage.failures += has_failed
    unlock_ledger(ledger)


cdef void catch_up(Ledger* ledger) noexcept nogil:
    """With what the pools have done since PyTorch's last call."""
    cdef Source* source = newest_source(ledger)
    while source != NULL:
        notice_departures(ledger, source)
        lock_ledger(ledger)
        count_growth(&ledger.usage, source)
        unlock_ledger(ledger)
        source = source.older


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
    cdef int64_t spare = spare_bytes(<PoolState*>source.handle, &counters) if has_pool else 0
    catch_up(ledger)
    lock_ledger(ledger)
    if has_pool:
        count_reserved(&ledger.usage, &counters, spare, min(ledger.cap - min(ledger.cap, ledger.outside), 1ULL << 62))
    out[0] = ledger.usage
    unlock_ledger(ledger)
    return DONE


cdef size_t spare_bytes(PoolState* pool, const Counters* counters) noexcept nogil:
    """What the pool has on the card besides live blocks. Its counters can tell only while those are all there."""
    cdef PoolUsage usage
    cdef size_t spare = counters.reserved_bytes - min(counters.reserved_bytes, counters.live_bytes)
    if glimpse(&pool.away.bytes) != 0 and pool_usage(pool, NULL, &usage) == OK:
        return max(spare, usage.idle_bytes + usage.pending_bytes + usage.graph_bytes)
    return spare


cdef void count_reserved(Usage* own, const Counters* pool, int64_t spare, int64_t cap) noexcept nogil:
    """Callers take reserved less allocated to be available. Others' blocks are not, nor is what passes a cap."""
    cdef Tally* tensors = &own.bytes[<int>ANY_SIZE]
    own.reserved = max(min(tensors.current + spare, cap), tensors.current)
    # What the others held at the pool's peak is not known, so the present figure stands in for it.
    cdef int64_t peak = tensors.current + spare + <int64_t>(pool.peak_reserved_bytes - pool.reserved_bytes)
    own.peak_reserved = max(own.peak_reserved, min(peak, cap), tensors.peak)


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
    catch_up(ledger)
    lock_ledger(ledger)
    forget_totals(&ledger.usage)
    unlock_ledger(ledger)
    return DONE


cdef public Outcome ga_torch_reset_peaks(int device) noexcept with gil:
    if not is_device(device):
        return refuse_device()
    cdef Ledger* ledger = ledger_of(device)
    with nogil:
        catch_up(ledger)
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


cdef inline int size_class(size_t nbytes) noexcept nogil:
    return SMALL if nbytes <= <size_t>LARGEST_SMALL_BLOCK else LARGE


cdef inline void count(Usage* usage, size_t nbytes, size_t counted_bytes, int sign) noexcept nogil:
    cdef int size = size_class(nbytes)
    add(&usage.blocks[<int>ANY_SIZE], sign)
    add(&usage.blocks[size], sign)
    add(&usage.bytes[<int>ANY_SIZE], sign * <int64_t>counted_bytes)
    add(&usage.bytes[size], sign * <int64_t>counted_bytes)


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
