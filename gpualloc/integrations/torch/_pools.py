"""Which pool serves PyTorch on each device, and what PyTorch asks of those pools as a whole."""

from gpualloc._base.sizes import parse_size
from gpualloc._core import Pool
from gpualloc._pools.defaults import default_pool
from gpualloc.devices import mem_info
from gpualloc.integrations import _settings

pools_used: list[Pool] = []  # former defaults too, since tensors may still lie in them
_peers: set[tuple[int, int]] = set()  # (device, peer): PyTorch asks once, but a device's pool may be replaced


def pool_of(device: int) -> Pool:
    pool = default_pool(device)
    if pool not in pools_used:
        pools_used.append(pool)
    for owner, peer in list(_peers):
        if owner == device:
            pool.grant_access(peer)
    return pool


def grant_peer(device: int, peer: int) -> None:
    pool_of(device).grant_access(peer)
    _peers.add((device, peer))


def trim() -> None:
    for pool in pools_used:
        if pool._is_usable():
            pool.trim()


def get_fraction(device: int) -> float:
    pool = pool_of(device)
    return 1 if pool.limit is None else min(pool.limit / mem_info(pool.device).total, 1)


def set_fraction(device: int, fraction: float) -> None:
    """Sets the pool's limit, but never above the one that the program was started with."""
    pool = pool_of(device)
    total = mem_info(pool.device).total
    ceiling = _settings.current().limit
    pool.limit = min(int(fraction * total), total if ceiling is None else parse_size(ceiling, "limit", total))
