# Making, configuring and ending pools. Each call takes the lock itself, and may block.

from gpualloc._driver cimport Context, MemoryKind
from gpualloc.engine.observe.recorder cimport Recorder
from gpualloc.engine.state cimport Backing, PoolState

ctypedef const char* (*SiteFinder)() noexcept nogil

cdef PoolState* pool_create(const Context* context, MemoryKind kind, Backing backing,
                            SiteFinder find_site) noexcept nogil
# Drops a hold. A pool that nobody holds ends once no graph or pending work needs its memory, now or at a later reap.
cdef void pool_release(PoolState* pool) noexcept nogil
cdef void pools_reap() noexcept nogil

# `setting` is the pool's limit or its headroom. Trims down to the new value.
cdef int pool_set_budget(PoolState* pool, size_t* setting, size_t value) noexcept nogil
cdef void pool_cap_idle(PoolState* pool, size_t idle_limit) noexcept nogil
cdef void pool_start_debugging(PoolState* pool) noexcept nogil
cdef int pool_grant_peer(PoolState* pool, int ordinal) noexcept nogil
cdef bint pool_start_recording(PoolState* pool, Recorder* recorder, bint with_sites) noexcept nogil
cdef Recorder* pool_stop_recording(PoolState* pool) noexcept nogil
