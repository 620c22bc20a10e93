"""Which pool serves PyTorch on each device, and what PyTorch asks of those pools as a whole."""

from gpualloc._core import Pool, default_pool, new_pool
from gpualloc._pools.defaults import locked, set_cap
from gpualloc.devices import mem_info, resolve_device
from gpualloc.integrations._first_use import adopt_cap
from gpualloc.integrations.torch import _environment

pools_used: list[Pool] = []  # former defaults too, since tensors may still lie in them
uncached: dict[int, Pool] = {}  # by device: PyTorch's own while its caching is off, so the other libraries keep theirs
_peers: set[tuple[int, int]] = set()  # (device, peer): PyTorch asks once, but a device's pool may be replaced
_fractions: dict[int, float] = {}  # by device
_is_caching = True
_PINNED_SLACK = 0.09  # with the pages that live blocks cover in part, it stays within a tenth of the peak


def pool_of(device: int) -> Pool:
    with locked():
        if _is_caching and not _environment.is_caching_off():
            pool = default_pool(resolve_device(device))
        else:
            if device not in uncached:
                uncached[device] = new_pool(resolve_device(device), backing="exact")
            pool = uncached[device]
        if pool not in pools_used:
            _prepare(pool, device)
            pools_used.append(pool)
        return pool


def _prepare(pool: Pool, device: int) -> None:
    fraction = _environment.memory_fraction()
    if fraction is not None:
        adopt_cap(pool, "torch", int(fraction * mem_info(pool.device).total))
    for owner, peer in _peers:
        if owner == device:
            pool.grant_access(resolve_device(peer))


def grant_peer(device: int, peer: int) -> None:
    with locked():
        for pool in {pool_of(device), *pools_used}:
            if pool.device.ordinal == device and pool._is_usable():
                pool.grant_access(resolve_device(peer))
        _peers.add((device, peer))


def open_pinned(device: int) -> Pool | None:
    """None if the driver cannot page host memory. Slabs would pin nearly as much as PyTorch's own allocator does."""
    try:
        pool = new_pool(resolve_device(device), "pinned", "paged")
    except ValueError:
        return None
    pool.slack = _PINNED_SLACK
    return pool


def trim() -> None:
    for pool in pools_used:
        if pool._is_usable():
            pool.trim()


def get_fraction(device: int) -> float:
    pool = pool_of(device)
    return 1 if pool.limit is None else min(pool.limit / mem_info(pool.device).total, 1)


def set_fraction(device: int, fraction: float) -> None:
    pool = pool_of(device)
    set_cap(pool, "torch", int(fraction * mem_info(pool.device).total))
    _fractions[device] = fraction


def set_caching(is_on: bool) -> None:
    global _is_caching
    with locked():
        _is_caching = is_on
        for device, fraction in list(_fractions.items()):
            set_fraction(device, fraction)
