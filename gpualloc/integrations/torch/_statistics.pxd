# PyTorch's memory statistics.

from libc.stdint cimport int64_t

from gpualloc.integrations.torch._types cimport ANY_SIZE, LARGE, SMALL, Outcome, Tally, Usage

cdef enum:
    LARGEST_SMALL_BLOCK = 1 << 20   # where PyTorch's statistics divide small from large

cdef Outcome usage(int device, Usage* out) noexcept nogil
cdef Outcome reset_totals(int device) noexcept nogil
cdef Outcome reset_peaks(int device) noexcept with gil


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
