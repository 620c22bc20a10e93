# The hot path: PyTorch's allocations, frees and recorded streams.

from libc.stdint cimport uint64_t

from gpualloc.integrations.torch._types cimport Outcome, Stream

cdef Outcome allocate(size_t nbytes, int device, Stream stream, uint64_t space, void** ptr) noexcept nogil
cdef size_t free(void* ptr, int* device) noexcept nogil
cdef Outcome record_stream(void* ptr, Stream stream) noexcept nogil
