# Blocks that were recorded on other streams go back to their own, as soon as those are done.
#
# Left alone they would wait for the next miss, while their own stream cut into other ranges.

# Due after such a free, and then before each request for as long as it returns True. Skipping it is always safe.
cdef bint pool_collect_returns(PoolState* pool) noexcept nogil
