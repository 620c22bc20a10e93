"""Access between GPUs. What a library does to enable it covers the driver's own allocations, but not mapped pages."""

import contextlib
import weakref

from gpualloc._base.errors import DriverError
from gpualloc._core import Pool, default_pool
from gpualloc._pools.defaults import locked
from gpualloc.devices import BaseDevice

_linked: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_readers: "weakref.WeakKeyDictionary[Pool, frozenset[BaseDevice]]" = weakref.WeakKeyDictionary()


def grant(pool: Pool, reader: BaseDevice) -> None:
    with locked():
        pool.grant_access(reader)
        _readers[pool] = _readers.get(pool, frozenset()) | {reader}


def linked_pool(ordinal: int | None) -> Pool:
    """A default pool, for a library that enables peer access without telling its allocator.

    The GPUs that are asked for here get access to each other's pools.
    """
    pool = default_pool(ordinal)
    if pool not in _linked:
        with locked():
            for other in [other for other in _linked if other.device.ordinal != pool.device.ordinal]:
                for owner, reader in (pool, other.device), (other, pool.device):
                    if owner.backing == "paged" and other._is_usable() and reader._can_reach(owner.device):
                        grant(owner, reader)
            _linked.add(pool)
    return pool


def empty_cache(pool: Pool) -> None:
    """`cudaFree` waits for the GPUs that have peer access too, and programs rely on that."""
    readers = _readers.get(pool)
    if readers and (stats := pool.stats()).reserved_bytes > stats.live_bytes - stats.host_bytes:
        for reader in readers:
            with contextlib.suppress(DriverError):  # its context is gone, or broken, and so is its work
                reader.synchronize()
    pool.trim()
