"""Which pool serves PyTorch on each device, and what PyTorch asks of those pools as a whole."""

from gpualloc._core import Pool, default_pool, new_pool
from gpualloc._pools.defaults import locked
from gpualloc.devices import mem_info, resolve_device
from gpualloc.integrations.torch import _environment

pools_used: list[Pool] = []  # former defaults too, since tensors may still lie in them
uncached: dict[int, Pool] = {}  # by device: PyTorch's own while its caching is off, so the other libraries keep theirs
_granted: set[tuple[int, int]] = set()  # (device, peer): PyTorch asks once, but a device's pool may be replaced
fractions: dict[int, float] = {}  # by device: those that the program has set
_is_caching = True


def pool_of(device: int) -> Pool:
    with locked():
        if _is_caching and not _environment.is_caching_off():
            pool = default_pool(resolve_device(device))
        else:
            if device not in uncached:
                uncached[device] = new_pool(resolve_device(device), backing="exact")
            pool = uncached[device]
        if pool not in pools_used:
            for owner, peer in _granted:
                if owner == device:
                    pool.grant_access(resolve_device(peer))
            pools_used.append(pool)
        return pool


def grant_peer(device: int, peer: int) -> None:
    with locked():
        for pool in {pool_of(device), *pools_used}:
            if pool.device.ordinal == device and pool._is_usable():
                pool.grant_access(resolve_device(peer))
        _granted.add((device, peer))


def open_pinned(device: int) -> Pool | None:
    """None if the driver cannot page host memory. Slabs would pin nearly as much as PyTorch's own allocator does."""
    try:
        return new_pool(resolve_device(device), "pinned", "paged")
    except ValueError:
        return None


def trim() -> None:
    for pool in pools_used:
        if pool._is_usable():
            pool._empty_cache()


def fraction_of(device: int) -> float:
    return fractions[device] if device in fractions else _environment.memory_fraction()


def cap_of(device: int) -> int:
    return round(fraction_of(device) * mem_info(resolve_device(device)).total)


def get_fraction(device: int) -> float:
    """Or the pool's limit, if that is lower: programs size themselves by it."""
    pool = pool_of(device)
    return min(fraction_of(device), 1 if pool.limit is None else pool.limit / mem_info(pool.device).total)


def set_caching(is_on: bool) -> None:
    global _is_caching
    with locked():
        _is_caching = is_on
