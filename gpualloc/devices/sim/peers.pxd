# Work on one simulated card that touches another's memory. Call these with no card's mutex held.

from gpualloc._driver cimport Driver
from gpualloc.devices.sim.state cimport Card, Span


cdef void cards_add(Card* card) noexcept nogil
cdef void cards_remove(Card* card) noexcept nogil
cdef bint span_is_reachable(Card* user, Span span) noexcept nogil   # on whichever card it lies
cdef void add_peer_calls(Driver* driver) noexcept nogil
