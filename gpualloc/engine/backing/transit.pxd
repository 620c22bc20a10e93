# Exchanging the page behind some addresses for another, with its bytes: from the card to the host, or back.
#
# Mapping a host page costs half as much as copying it, and mapping one of the card's next to nothing. So a host page
# is only ever mapped at its own addresses, and the card's page is mapped aside while the bytes are copied:
#
#     leaving:    map the card's aside, put the host's in its place, copy
#     returning:  map the card's aside, copy, put it in the place of the host's
#
# Pages that adjoin go as a group. Groups take turns on two streams, so that one is mapped while another is copied.

from gpualloc.engine.heap.granules cimport Page
from gpualloc.engine.state cimport SlowPath

# Without the lock, while nothing uses the pages. Swaps `pages[i]` and `others[i]` for each exchange that succeeds, so
# whatever happens, `pages` have the bytes afterwards and `others` back nothing. All go the same way, and at
# least one. A page that is exchanged for a DROPPED one loses its bytes.
cdef int transit_exchange(SlowPath* slow, Page* pages, Page* others, size_t count) noexcept nogil
