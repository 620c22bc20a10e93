from gpualloc.engine.api cimport PoolState

cdef object read_stats(PoolState* pool)
cdef list read_segments(PoolState* pool)    # a list of BlockInfo for each segment
