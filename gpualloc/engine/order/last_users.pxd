# A stack's last users: for each part of its region above the head, the work that may still touch it.

from libc.stdint cimport uint64_t

from gpualloc.engine.state cimport Lane, PoolState, SlowPath, StackState

cdef bint users_reserve(StackState* stack, size_t count) noexcept nogil
cdef void users_add(StackState* stack, size_t start, size_t end, Lane* lane, uint64_t sequence) noexcept nogil
cdef void users_tidy(SlowPath* slow, StackState* stack) noexcept nogil
cdef bint users_admit(SlowPath* slow, StackState* stack, Lane* lane, size_t end) noexcept nogil
cdef bint users_pass_to_region(StackState* stack) noexcept nogil

cdef bint stack_is_away(StackState* stack) noexcept nogil           # its region is, so that it must overflow
cdef void stacks_leave_fast_path(PoolState* pool) noexcept nogil

cdef size_t stack_give_back(StackState* stack) noexcept nogil       # its region, if it is empty; returns the bytes
cdef size_t stacks_give_back(PoolState* pool) noexcept nogil
