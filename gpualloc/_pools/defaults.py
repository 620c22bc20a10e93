"""The pool that a process shares on each device."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from gpualloc._base.types import Backing, Kind
from gpualloc._pools.interface import PoolLike
from gpualloc.devices import BaseDevice

_pools: dict[tuple[BaseDevice, str], PoolLike] = {}
_settings: dict[str, Any] = {}
_on_create: Callable[[Any], None] | None = None
_listeners: list[Callable[[], None]] = []
_lock = threading.RLock()  # re-entrant, because the collector may run a finalizer that allocates


def find_or_make(pool_type: Callable[..., PoolLike], device: BaseDevice, kind: Kind) -> PoolLike:
    key = device, kind
    pool = _pools.get(key)
    if pool is not None:
        return pool
    with _lock:
        if key not in _pools:
            _forget_unusable()
            _pools[key] = make(pool_type, device, kind, None)
        return _pools[key]


def make(pool_type: Callable[..., PoolLike], device: BaseDevice, kind: Kind, backing: Backing | None) -> PoolLike:
    pool = pool_type(device, kind=kind, backing=backing or (_settings.get("backing") if kind == "device" else None))
    pool._align_for_libraries()
    # One that its caller wants without pages cannot spill, which is no fault of the settings.
    _apply(pool, {name: value for name, value in _settings.items() if name != "spill" or not backing}, _on_create)
    return pool


def replace(pool: PoolLike) -> None:
    pool._align_for_libraries()
    with _lock:
        _pools[pool.device, pool.kind] = pool
    _announce()


def configure(settings: dict[str, Any], on_create: Callable[[Any], None] | None = None) -> None:
    """Applies the result of `check_settings` to every default pool of device memory, present and future."""
    global _on_create
    with _lock:
        pools = existing_pools()
        for pool in pools:
            if pool.kind == "device" and settings.get("backing", pool.backing) != pool.backing:
                raise RuntimeError(
                    f"it is too late to choose a backing: the default pool of {pool.device!r} is already "
                    f"{pool.backing!r}. Choose it before the first allocation, or with `gpualloc run --backing`"
                )
        _settings.update(settings)
        _on_create = on_create or _on_create
        for pool in pools:
            _apply(pool, settings, on_create)


def locked() -> AbstractContextManager[object]:
    """For a caller that prepares a pool. With a lock of its own, a finalizer could take the two in either order."""
    return _lock


def existing_pools() -> list[PoolLike]:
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


def _apply(pool: PoolLike, settings: dict[str, Any], on_create: Callable[[Any], None] | None) -> None:
    if "debug" in settings:
        pool._start_debugging()
    if pool.kind != "device":
        return
    for name, value in settings.items():
        if name not in ("debug", "backing"):  # the others are writable attributes
            setattr(pool, name, value)
    if on_create is not None:
        on_create(pool)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
