# The hot path: PyTorch's allocations, frees and recorded streams.

from libc.stdint cimport uint64_t

from gpualloc.integrations.torch._ledger cimport Entry, Ledger, Source
from gpualloc.integrations.torch._types cimport Outcome, Stream

cdef Outcome allocate(size_t nbytes, int device, Stream stream, uint64_t space, void** ptr) noexcept nogil
cdef size_t free(void* ptr, int* device) noexcept nogil
cdef Outcome record_stream(void* ptr, Stream stream) noexcept nogil
cdef void admit(Ledger* ledger, Entry* entry, bint is_immortal) noexcept nogil      # a block that a pool has handed out
cdef void unlock_and_attach(Ledger* ledger, Source* source, Stream stream) noexcept nogil
cdef bint find_entry(void* ptr, Entry* entry) noexcept nogil
