"""Tells the pools of a library's captures, where the driver was loaded too early for the interposer to see them."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpualloc import default_pool
from gpualloc.devices import BaseDevice, watch

_PER_THREAD_STREAM = 2


class _Capture(NamedTuple):
    device: BaseDevice
    end: Callable[[], object]  # does nothing a second time


class _Life:
    """Of one thread's own stream."""


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.life = _Life()


_this_thread = _ThisThread()
_under_way: dict[Hashable, _Capture] = {}


@contextmanager
def beginning(ordinal: int, handle: int, holder: object = None, holder_owns: bool = False) -> Iterator[None]:
    """Around the call that begins a capture. The pools fence nothing until it ends, or `holder` dies.

    If `holder_owns` the stream, `destroying` is sure to be called. Until then the pools can ask the stream, and so
    notice a capture that another library has ended.
    """
    key, device = _key(ordinal, handle), default_pool(ordinal).device
    _forget_if_over(key, handle)
    if key in _under_way or not watch.announce_capture(device, handle, holder_owns):
        yield
        return
    holder = _this_thread.life if handle == _PER_THREAD_STREAM else holder or device
    _under_way[key] = _Capture(device, weakref.finalize(holder, _forget, key, device, handle))
    with ending(ordinal, handle):  # in case it is refused
        yield


@contextmanager
def ending(ordinal: int, handle: int) -> Iterator[None]:
    """An error tells nothing: a broken capture ends with one, and one that the wrong thread tries to end goes on."""
    try:
        yield
    finally:
        _forget_if_over(_key(ordinal, handle), handle)


def destroying(handle: int) -> None:
    """Before the stream is destroyed, and its capture with it."""
    if capture := _under_way.get(handle):
        capture.end()


def _key(ordinal: int, handle: int) -> Hashable:
    return (ordinal, threading.get_ident()) if handle == _PER_THREAD_STREAM else handle


def _forget_if_over(key: Hashable, handle: int) -> None:
    capture = _under_way.get(key)
    if capture and not watch.is_capturing(capture.device, handle):
        capture.end()


def _forget(key: Hashable, device: BaseDevice, handle: int) -> None:
    _under_way.pop(key, None)
    watch.withdraw_capture(device, handle)
