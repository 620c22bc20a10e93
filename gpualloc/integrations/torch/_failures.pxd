# An exception cannot pass through PyTorch, so a hook returns an Outcome and leaves the error's text for this thread.

from gpualloc.integrations.torch._types cimport Outcome

cdef Outcome fail(BaseException error) noexcept
cdef Outcome fail_to_allocate(error, int device, size_t card_bytes) noexcept
cdef Outcome fail_with_status(int status) noexcept with gil
cdef Outcome refuse(const char* why) noexcept nogil
cdef Outcome refuse_device() noexcept nogil
cdef const char* message() noexcept nogil
