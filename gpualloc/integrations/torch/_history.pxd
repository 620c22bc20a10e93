# PyTorch's memory history, its trace trackers and its snapshots.

from libc.stdint cimport uint64_t
from libcpp cimport bool as cbool

from gpualloc.integrations.torch._ledger cimport Entry, Ledger
from gpualloc.integrations.torch._threads cimport load_pointer
from gpualloc.integrations.torch._types cimport HistorySettings, Outcome, Reader, Witness

cdef const Witness* watcher         # NULL while there is neither a history nor a tracker

cdef void record_history(const Witness* witness, HistorySettings settings) noexcept nogil
cdef void start_tracking(const Witness* witness) noexcept nogil
cdef void annotate(int device, void* note) noexcept nogil
cdef void note_failure(size_t nbytes, int device, void* stream, size_t free_bytes) noexcept nogil
cdef Outcome snapshot(uint64_t space, cbool with_events, Reader reader) noexcept nogil

# Only while it is watched, and with no lock held. The block is in its ledger meanwhile.
cdef void note_allocation(Ledger* ledger, const Entry* entry) noexcept nogil
cdef void note_free(Ledger* ledger, const Entry* entry) noexcept nogil
cdef void note_trim(Ledger* ledger) noexcept nogil


cdef inline bint is_watched() noexcept nogil:
    return load_pointer(&watcher) != NULL
