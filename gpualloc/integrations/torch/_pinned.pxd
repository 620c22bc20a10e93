# PyTorch's pinned tensors, from one paged pool of host memory.

from libcpp cimport bool as cbool

from gpualloc.integrations.torch._types cimport Outcome, Usage

cdef Outcome pin(size_t nbytes, int device, void** ptr) noexcept nogil
cdef void unpin(void* ptr) noexcept nogil
cdef void* find_pinned(const void* inside) noexcept nogil
cdef Outcome record_pinned(void* ptr, void* stream) noexcept nogil
cdef Outcome share_pinned(int device) noexcept with gil
cdef Outcome trim_pinned() noexcept nogil
cdef void pinned_usage(Usage* out) noexcept nogil
cdef void reset_pinned(cbool peaks) noexcept nogil
