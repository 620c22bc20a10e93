"""Page-locking host memory that the caller owns."""

from typing import SupportsIndex

from gpualloc._memory.operands import host_range
from gpualloc._memory.ranges import HostRange
from gpualloc._memory.registrations import Registration, undo_latest
from gpualloc.devices import BaseDevice, resolve_device


def host_register(array: object, device: BaseDevice | SupportsIndex | None = None) -> Registration:
    """Page-locks a host buffer, for every device, and keeps it alive. Registrations may repeat, nest and overlap."""
    host = _dense_range(array)
    registration = Registration(host)
    try:
        registration._begin(resolve_device(device), host)
    except BaseException:  # such as a Ctrl-C that came while the driver was busy, and is raised once it has succeeded
        registration._undo()
        raise
    return registration


def host_unregister(array: object) -> None:
    """Undoes the latest registration of exactly this range."""
    host = _dense_range(array)
    if undo_latest(host):
        return
    raise ValueError(f"the {host.nbytes} bytes at {host.address:#x} are not a range that was given to host_register")


def _dense_range(array: object) -> HostRange:
    host = host_range(array, "the array", "a host buffer")
    if not host.is_dense:
        raise ValueError("the array is not contiguous")
    return host
