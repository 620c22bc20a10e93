"""cuda.core's `Device.allocate` and `Device.memory_resource`, from the default pools."""

import weakref
from functools import cache
from typing import Any

from cuda.core import Buffer, Device, MemoryResource
from cuda.core._utils.cuda_utils import CUDAError

from gpualloc import OutOfMemoryError
from gpualloc.integrations._by_address import AddressTable

__all__ = ["install"]

_BUFFERS_HOLD_STREAMS = hasattr(Buffer, "set_deallocation_stream")  # from cuda.core 1.2

_own_property = Device.memory_resource
_overridden: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by id: equal Devices differ


def install() -> None:
    """Hooks cuda.core. It is never too late: buffers that exist already go back to where they came from."""
    # Each thread has its own Device objects, and making one initialises CUDA, so the default is changed on the class.
    Device.memory_resource = property(_get_resource, _set_resource, doc=_own_property.__doc__)


def _get_resource(device: Any) -> Any:
    return _own_property.fget(device) if id(device) in _overridden else _resource(device.device_id)


def _set_resource(device: Any, resource: Any) -> None:
    _own_property.fset(device, resource)
    _overridden[id(device)] = device


class _PoolResource(MemoryResource):  # type: ignore[misc]
    is_device_accessible = True
    is_host_accessible = False
    is_managed = False

    def __init__(self, ordinal: int) -> None:
        self._table = AddressTable(ordinal)

    @property
    def device_id(self) -> int:
        return self._table.ordinal

    def allocate(self, size: int, stream: Any) -> Any:
        if not hasattr(stream, "__cuda_stream__"):
            raise TypeError(
                f"stream must be a Stream or a GraphBuilder, such as device.default_stream, not {type(stream).__name__}"
            )
        ordered_on = {"stream": stream} if _BUFFERS_HOLD_STREAMS else {}
        try:
            address = self._table.allocate(size, stream.__cuda_stream__()[1])
        except OutOfMemoryError as error:
            raise CUDAError(f"CUDA_ERROR_OUT_OF_MEMORY: {error}") from error
        return Buffer.from_handle(address, size, mr=self, **ordered_on)

    def deallocate(self, ptr: Any, size: int, stream: Any = None) -> None:
        self._table.free(int(ptr), None if stream is None else stream.__cuda_stream__()[1])


_resource = cache(_PoolResource)
