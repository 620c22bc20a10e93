"""Page-locking host memory that the caller owns."""

from typing import SupportsIndex

from gpualloc._base.sizes import format_size
from gpualloc._memory.in_flight import release_finished
from gpualloc._memory.operands import host_range
from gpualloc._memory.page_locks import Claim, lock_pages
from gpualloc._memory.ranges import HostRange
from gpualloc.devices import BaseDevice, resolve_device


class Registration:
    """One `host_register`. It lasts until it is undone, whether or not this object is kept."""

    def __init__(self, host: HostRange, claim: Claim) -> None:
        self._range = host.address, host.nbytes
        self._held = [(host, claim)]  # empty once undone; popping is atomic

    def unregister(self) -> None:
        """Undoes it. Pages stay locked while another registration, or an unfinished copy, covers them."""
        if not self._undo():
            raise ValueError("this registration has been undone already")

    def _undo(self) -> bool:
        try:
            host, claim = self._held.pop()
        except IndexError:
            return False
        try:
            release_finished()
            claim.release()
        except BaseException:
            self._held.append((host, claim))
            raise
        del _registrations[self]
        return True

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo()

    def __repr__(self) -> str:
        address, nbytes = self._range
        return f"<gpualloc.Registration of {format_size(nbytes)} at {address:#x}{'' if self._held else ', undone'}>"


_registrations: dict[Registration, None] = {}  # oldest first


def host_register(array: object, device: BaseDevice | SupportsIndex | None = None) -> Registration:
    """Page-locks a host buffer, for every device, and keeps it alive. Registrations may repeat, nest and overlap."""
    host = _dense_range(array)
    release_finished()
    registration = Registration(host, lock_pages(resolve_device(device), host))
    _registrations[registration] = None
    return registration


def host_unregister(array: object) -> None:
    """Undoes the latest registration of exactly this range."""
    host = _dense_range(array)
    for registration in reversed(list(_registrations)):
        if registration._range == (host.address, host.nbytes) and registration._undo():
            return
    raise ValueError(f"the {host.nbytes} bytes at {host.address:#x} are not a range that was given to host_register")


def _dense_range(array: object) -> HostRange:
    host = host_range(array, "the array", "a host buffer")
    if not host.is_dense:
        raise ValueError("the array is not contiguous")
    return host
