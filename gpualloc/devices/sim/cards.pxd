from libc.stdint cimport uint64_t

from gpualloc._driver cimport Context
from gpualloc.devices.sim.state cimport Card, Sim


cdef Card* card_new(size_t total_bytes, size_t host_bytes, bint paged, uint64_t seed, int ordinal) except NULL
cdef Context context_new(Card* card) noexcept nogil     # the card lives from the first `retain` to the last `release`
cdef void context_destroy(Sim* sim) noexcept nogil      # with the mutex held
