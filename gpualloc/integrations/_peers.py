"""Access between GPUs. What a library does to enable it neither covers mapped pages, nor tells the pool's fences."""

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
                    if other._is_usable() and reader._can_reach(owner.device):
                        owner._add_peer(reader)
            _linked.add(pool)
    return pool
