"""The check that follows each test."""

from gpualloc._bridge.status cimport check_status
from gpualloc.engine.api cimport OK, PoolState, pool_check, pools_reap, registry_next


def check_every_pool():
    """Ends the pools that nothing needs any more, and checks the others."""
    cdef PoolState* pool
    cdef int status = OK
    with nogil:
        pools_reap()
        pool = registry_next(NULL)
        while pool != NULL:
            status = status or pool_check(pool)
            pool = registry_next(pool)
    check_status(status)
