from gpualloc.engine.api cimport PoolState, Space

cdef object read_stats(PoolState* pool, Space* tag)       # of the whole pool if that is NULL
cdef list read_segments(PoolState* pool)    # a list of BlockInfo for each segment
