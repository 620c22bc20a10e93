# Pages of the card or of the host, for sleeping, waking and spilling. Host pages take 0.3 s a GiB to make, so those
# that fall out of use are kept, up to the most that were ever in use at once.

from gpualloc.engine.heap.granules cimport Page
from gpualloc.engine.state cimport SlowPath

# Gives each page a handle of its size and place, or else gives none. The caller has checked the budget. Releases the
# lock while it makes host pages.
cdef int supply_obtain(SlowPath* slow, Page* pages, size_t count) noexcept nogil
cdef void supply_take_back(SlowPath* slow, Page page) noexcept nogil    # one that backs no address; keeps the lock
cdef void supply_trim(SlowPath* slow, size_t keep) noexcept nogil       # the unused host pages; releases the lock
