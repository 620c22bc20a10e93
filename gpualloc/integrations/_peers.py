"""Access between GPUs. What a library does to enable it covers the driver's own allocations, but not mapped pages."""

import weakref

from gpualloc._core import Pool, default_pool
from gpualloc._pools.defaults import locked

_linked: "weakref.WeakSet[Pool]" = weakref.WeakSet()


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
                        owner.grant_access(reader)
            _linked.add(pool)
    return pool
