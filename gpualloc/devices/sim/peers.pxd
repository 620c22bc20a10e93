# Work on one simulated card that touches another's memory. Call these with no card's mutex held.

from gpualloc._driver cimport Driver
from gpualloc.devices.sim.state cimport Card, Operation


cdef void cards_add(Card* card) noexcept nogil
cdef void cards_remove(Card* card) noexcept nogil
cdef bint operands_are_reachable(const Operation* operation) noexcept nogil     # on whichever cards they lie
cdef void add_peer_calls(Driver* driver) noexcept nogil
