from gpualloc._objects.buffer cimport Internals
from gpualloc.engine.api cimport PoolState, Space

cdef Space* find_tag(PoolState* pool, name) except NULL     # raises ValueError if the pool has none of that name
cdef object open_tag(Internals internals, name)
cdef object put_to_sleep(PoolState* pool, tuple names, keep)
cdef int wake_up(pool, Internals internals, tuple names) except -1
cdef int set_spill(PoolState* pool, value) except -1
