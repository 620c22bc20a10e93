# Blocks that were recorded on other streams go back to their own, as soon as those are done.
#
# Left alone they wait for the next miss, whose events then cover all the work that was queued in between.

# Due after such a free, and then before each request for as long as it returns True. Skipping it is always safe.
cdef bint pool_collect_returns(PoolState* pool) noexcept nogil
