"""The pool that a process shares on each device."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from gpualloc._base.sizes import LARGEST_SIZE, Size, parse_size
from gpualloc._base.types import Kind
from gpualloc._core import Pool
from gpualloc.devices import BaseDevice, resolve_device


class _Settings(NamedTuple):
    limit: Size | None = None
    headroom: Size | None = None
    debug: bool = False
    on_create: Callable[[Pool], None] | None = None


_pools: dict[tuple[BaseDevice, str], Pool] = {}
_settings = _Settings()
_listeners: list[Callable[[], None]] = []
_lock = threading.RLock()  # re-entrant, because the collector may run a finalizer that allocates


def default_pool(device: BaseDevice | int | None = None, *, kind: Kind = "device") -> Pool:
    """The pool that every integration draws on for `device`, made on first use."""
    key = resolve_device(device), kind
    pool = _pools.get(key)
    if pool is not None:
        return pool
    with _lock:
        if key not in _pools:
            _forget_unusable()
            pool = Pool(key[0], kind=kind)
            _apply(_settings, pool)
            _pools[key] = pool
        return _pools[key]


def pool_or_default(pool: Pool | None) -> Pool:
    if pool is None:
        return default_pool()
    if not isinstance(pool, Pool):
        raise TypeError(f"pool must be a Pool or None, not {type(pool).__name__}")
    return pool


def set_default_pool(pool: Pool) -> None:
    """Makes `pool` the default for its device and kind. Buffers of the former default stay valid."""
    if not isinstance(pool, Pool):
        raise TypeError(f"expected a Pool, not {type(pool).__name__}")
    with _lock:
        _pools[pool.device, pool.kind] = pool
    _announce()


def configure(
    *,
    limit: Size | None = None,
    headroom: Size | None = None,
    debug: bool = False,
    on_create: Callable[[Pool], None] | None = None,
) -> None:
    """Applies the settings that are given to every default pool of device memory, present and future."""
    global _settings
    for name, value in (("limit", limit), ("headroom", headroom)):
        if value is not None:
            parse_size(value, name, LARGEST_SIZE)
    if not isinstance(debug, bool):
        raise TypeError(f"debug must be True or False, not {debug!r}")
    with _lock:
        for pool in existing_pools():
            _apply(_Settings(limit, headroom, debug, on_create), pool)
        _settings = _Settings(
            _settings.limit if limit is None else limit,
            _settings.headroom if headroom is None else headroom,
            debug or _settings.debug,
            on_create or _settings.on_create,
        )


def existing_pools() -> list[Pool]:
    with _lock:
        return [pool for pool in _pools.values() if pool._is_usable()]


def on_replacement(listener: Callable[[], None]) -> None:
    """Calls `listener` whenever a default pool is replaced, for callers that keep one at hand."""
    _listeners.append(listener)


def forget_device(device: BaseDevice) -> None:
    with _lock:
        for key in [key for key in _pools if key[0] == device]:
            del _pools[key]
    _announce()


def _announce() -> None:
    for listener in _listeners:
        listener()


def _forget_unusable() -> None:
    for device in {device for (device, _), pool in _pools.items() if not pool._is_usable()}:
        forget_device(device)


def _apply(settings: _Settings, pool: Pool) -> None:
    if settings.debug:
        pool._start_debugging()
    if pool.kind != "device":
        return
    if settings.limit is not None:
        pool.limit = settings.limit
    if settings.headroom is not None:
        pool.headroom = settings.headroom
    if settings.on_create is not None:
        settings.on_create(pool)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
