"""The engine's records, as the Python values of _base/stats.py."""

from libc.stdint cimport uintptr_t

from gpualloc._base.stats import BlockInfo, Stats

cdef tuple USE_NAMES = ("live", "idle", "pending", "graph")


cdef object stats_of(Usage* usage):
    stats = Stats(
        usage.counters.live_bytes,
        usage.counters.reserved_bytes,
        usage.counters.peak_live_bytes,
        usage.counters.peak_reserved_bytes,
        usage.counters.allocations - usage.counters.frees,
        usage.idle_bytes,
        usage.pending_bytes,
        usage.graph_bytes,
        usage.counters.pages_moved,
    )
    stats.host_bytes = usage.counters.host_bytes
    return stats


cdef object info_of(BlockRecord* record):
    site = record.site.decode(errors="replace") if record.site != NULL else None
    info = BlockInfo(
        record.address, record.requested, record.size, USE_NAMES[<int>record.use], <uintptr_t>record.stream, site
    )
    if record.tag != NULL:
        info.tag = record.tag.decode()
    return info
