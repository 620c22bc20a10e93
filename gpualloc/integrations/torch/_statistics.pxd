# PyTorch's memory statistics.

from libc.stdint cimport int64_t

from gpualloc.engine.api cimport Counters, PoolState
from gpualloc.integrations.torch._ledger cimport Ledger, Source
from gpualloc.integrations.torch._types cimport ANY_SIZE, LARGE, SMALL, Outcome, Tally, Usage

cdef enum:
    LARGEST_SMALL_BLOCK = 1 << 20   # where PyTorch's statistics divide small from large

cdef extern from * nogil:
    """
    __attribute__((no_sanitize("thread"))) static inline size_t ga_glimpse(const size_t* counter) {
        return *(const volatile size_t*)counter;
    }
    """
    size_t glimpse "ga_glimpse"(const size_t* counter)      # without its lock: a change missed now is seen next time

cdef void count_all_growth(Ledger* ledger) noexcept nogil
cdef void count_reserved(Usage* own, const Counters* pool) noexcept nogil
cdef void forget_totals(Usage* own) noexcept nogil
cdef void forget_peaks(Usage* own) noexcept nogil
cdef Outcome usage(int device, Usage* out) noexcept nogil
cdef Outcome reset_totals(int device) noexcept nogil
cdef Outcome reset_peaks(int device) noexcept with gil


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
