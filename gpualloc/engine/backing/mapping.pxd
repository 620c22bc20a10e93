# Mapping and unmapping pages. These touch no record of the pool's, so they need no lock.

from libc.stdint cimport uintptr_t

from gpualloc.engine.heap.granules cimport Page
from gpualloc.engine.state cimport PoolState

cdef int grant_access(PoolState* pool, uintptr_t address, size_t size) noexcept nogil   # to the device and its peers

# For pages that adjoin in one region, and are all mapped or all unmapped: the driver does these with fewer calls. Each
# does nothing if they are so already, and keeps `is_mapped` true to the facts.
cdef int pages_install(PoolState* pool, Page* pages, size_t count) noexcept nogil
cdef int pages_vacate(PoolState* pool, Page* pages, size_t count) noexcept nogil
cdef int pages_withdraw(PoolState* pool, Page* pages, size_t count) noexcept nogil  # for one who cannot try again later
