# PyTorch's private pools and their checkpoints, on the engine's private spaces. hooks.h describes the calls.

from libc.stdint cimport uint64_t
from libcpp cimport bool as cbool

from gpualloc.integrations.torch._types cimport Outcome, Placement, Stream

ctypedef void (*AddPlacement)(void* self, const Placement* block) noexcept nogil

cdef Outcome hold_space(int device, uint64_t space) noexcept nogil
cdef void release_space(int device, uint64_t space) noexcept nogil
cdef size_t count_holds(int device, uint64_t space) noexcept nogil
cdef Outcome enter_space(int device, uint64_t space, Stream stream) noexcept nogil
cdef void leave_space(int device, uint64_t space) noexcept nogil
cdef void set_lending(int device, uint64_t space, cbool lends) noexcept nogil
cdef void list_live(int device, uint64_t space, void* self, AddPlacement add) noexcept nogil
cdef Outcome restore(int device, uint64_t space, const Placement* blocks, size_t count) noexcept nogil
