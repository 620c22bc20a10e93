# A device's memory as PyTorch is shown it: its own blocks and the pools' free ranges, without other libraries' blocks.

from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from gpualloc.integrations.torch._ledger cimport Ledger
from gpualloc.integrations.torch._types cimport Piece

# In address order. For a `space` other than 0, only its own. Gives a pool's status.
cdef int lay_out(Ledger* ledger, uint64_t space, vector[Piece]* pieces) noexcept nogil
