# Reads a pool's statistics and blocks.

from gpualloc.engine.api cimport BlockRecord, Space, Usage, pool_records, pool_usage


cdef object read_stats(PoolState* pool, Space* tag):
    cdef Usage usage
    cdef int status
    with nogil:
        status = pool_usage(pool, tag, &usage)
    check_status(status)
    return stats_of(&usage)


cdef list read_segments(PoolState* pool):
    cdef BlockRecord* records = NULL
    cdef size_t count = 0, position
    cdef int status
    cdef list segments = []
    with nogil:
        status = pool_records(pool, &records, &count)
    check_status(status)
    try:
        for position in range(count):
            if records[position].starts_segment:
                segments.append([])
            segments[-1].append(info_of(&records[position]))
    finally:
        free(records)
    return segments
