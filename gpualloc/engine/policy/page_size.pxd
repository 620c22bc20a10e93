# How large new pages are. The driver charges by the page, about 70 us to make one of any size and as much to move or
# release it, so speed wants them large. A live block pins the pages that it partly covers, so memory wants them small.

from gpualloc.engine.state cimport Heap, PoolState, Space

cdef size_t page_size_for(PoolState* pool, Heap* heap, size_t size) noexcept nogil      # for a request of `size`
cdef size_t largest_page_of(PoolState* pool, Heap* heap) noexcept nogil     # that it may make, or take from another
# Pages up to this size are better replaced than moved: 0 unless the pool moves far more than it can afford.
cdef size_t page_size_outgrown(PoolState* pool, Heap* heap, size_t size) noexcept nogil
cdef void page_credit_spend(PoolState* pool, Space* space, size_t pages) noexcept nogil
cdef void page_refusal_note(PoolState* pool) noexcept nogil     # while the demand still counts the request that failed
cdef void page_trim_note(PoolState* pool, size_t released) noexcept nogil       # before the demand is reset
# For a heap that must grow although a request uses all its idle pages: `used` bytes of its free ones.
cdef void page_waste_note(PoolState* pool, Heap* heap, size_t used) noexcept nogil
cdef void page_waste_forget(Heap* heap) noexcept nogil     # it takes every block that it did at first
