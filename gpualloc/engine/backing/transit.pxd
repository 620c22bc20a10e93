# Exchanging the page behind some addresses for another, with its bytes: from the card to the host, or back.
#
# Mapping a host page costs most of what copying it does, and mapping one of the card's little. So a host page is only
# ever mapped at its own addresses, and the card's pages are mapped aside while the bytes are copied:
#
#     leaving:    put the host's page in the place of the card's, then copy from aside
#     returning:  copy to aside, then put the card's page in the place of the host's
#
# The driver cannot finish a mapping while a copy to the host runs, but does the work before that meanwhile. So all the
# card's pages are mapped aside before any copy starts, and the host's go in small groups that take turns on two
# streams: one is being mapped while another is copied.

from gpualloc.engine.heap.granules cimport Page
from gpualloc.engine.state cimport SlowPath

# Without the lock, while nothing uses the pages. Swaps `pages[i]` and `others[i]` for each exchange that succeeds, so
# whatever happens, `pages` have the bytes afterwards and `others` back nothing. All go the same way, and at
# least one. A page that is exchanged for a DROPPED one loses its bytes.
cdef int transit_exchange(SlowPath* slow, Page* pages, Page* others, size_t count) noexcept nogil
