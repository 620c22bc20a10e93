"""What happens when a library first draws on a pool: its cap from the environment, and access between GPUs."""

import weakref
from collections.abc import Callable

from gpualloc._core import Pool, default_pool
from gpualloc._pools.defaults import locked, set_cap


def adopt_cap(pool: Pool, library: str, nbytes: int | None) -> None:
    """Unlike a cap that the program sets, one from the environment never raises the pool's limit."""
    if nbytes is not None:
        former = pool.limit
        set_cap(pool, library, nbytes)
        pool.limit = min(limit for limit in (former, pool.limit) if limit is not None)


class LinkedPools:
    """The default pools, for a library that enables peer access without telling its allocator.

    That would not cover mapped pages. So the GPUs on which the library allocates get access to each other's pools.
    """

    def __init__(self, on_first_use: Callable[[Pool], None] | None = None) -> None:
        self._on_first_use = on_first_use
        self._used: weakref.WeakSet[Pool] = weakref.WeakSet()

    def __call__(self, ordinal: int) -> Pool:
        pool = default_pool(ordinal)
        if pool not in self._used:
            with locked():
                self._prepare(pool)
                self._used.add(pool)
        return pool

    def _prepare(self, pool: Pool) -> None:
        if self._on_first_use is not None:
            self._on_first_use(pool)
        for other in [other for other in self._used if other.device != pool.device and other._is_usable()]:
            for owner, peer in (pool, other.device), (other, pool.device):
                if owner.backing == "paged" and peer._can_reach(owner.device):
                    owner.grant_access(peer)
