# Blocks for other processes, and theirs for this one. hooks.h describes the calls.

from gpualloc.integrations.torch._types cimport Outcome


cdef Outcome share(void* ptr, char* handle, size_t* length, ptrdiff_t* offset) noexcept nogil
cdef Outcome open_shared(const char* handle, size_t length, int device, void** ptr, void** mapping) noexcept nogil
cdef void close_shared(void* mapping) noexcept nogil
