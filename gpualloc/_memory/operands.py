"""From whatever a caller names as one side of a transfer to a contiguous range of bytes."""

import math
from typing import Any, NamedTuple, Protocol

from gpualloc._base.types import StreamLike
from gpualloc._bridge.queue import Queue
from gpualloc._memory.ranges import HostRange, address_space
from gpualloc.devices import BaseDevice, Stream, current_device

_LEGACY_STREAM = 1


class Share(Protocol):
    """What a transfer needs of pooled memory. A Buffer or an Array gives one from its `_share_for_transfer`."""

    @property
    def pool(self) -> Any: ...
    def record_stream(self, other: StreamLike | None) -> None: ...
    def _queue(self, stream: StreamLike | None = None) -> Queue: ...


class Operand(NamedTuple):
    address: int
    nbytes: int
    owner: object  # keeps the range valid: a Buffer, a HostRange or another library's array
    producer: int | None = None  # the stream that another library's array names
    buffer: Share | None = None  # the owner, if the memory is a pool's

    def own_queue(self, device: BaseDevice) -> Queue | None:
        """The stream that its contents are ordered on, if it has one."""
        if self.buffer is not None:
            return self.buffer._queue()
        return None if self.producer is None else Queue.on(device, self.producer)


def operand(value: Any, role: str, *, written: bool = False) -> Operand:
    if hasattr(value, "_share_for_transfer"):
        share = value._share_for_transfer()  # another thread may free the caller's
        return Operand(share.ptr, share.nbytes, share, buffer=share)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is not None:
        found, is_contiguous, read_only = _from_interface(value, interface, role)
    else:
        host = host_range(value, role, "a Buffer, an Array, a CUDA array or a host buffer")
        found, is_contiguous, read_only = Operand(host.address, host.nbytes, host), host.is_contiguous, host.read_only
    if not is_contiguous:
        raise ValueError(f"{role} is not C-contiguous")
    if written and read_only:
        raise ValueError(f"{role} is read-only")
    return found


def host_range(value: Any, role: str, expected: str) -> HostRange:
    if getattr(getattr(value, "dtype", None), "hasobject", False):
        raise TypeError(f"{role} holds Python objects, not plain bytes")
    if HostRange.accepts(value):
        return HostRange(value)
    if hasattr(value, "__dlpack__"):  # such as PyTorch's CPU tensors
        import numpy

        return HostRange(numpy.from_dlpack(value))
    raise TypeError(f"{role} must be {expected}, not {type(value).__name__}")


def _from_interface(value: object, interface: dict[str, Any], role: str) -> tuple[Operand, bool, bool]:
    import numpy

    if interface.get("mask") is not None:
        raise ValueError(f"{role} is a masked array")
    shape, itemsize = interface["shape"], numpy.dtype(interface["typestr"]).itemsize
    address, read_only = interface["data"]
    nbytes = math.prod(shape) * itemsize
    is_contiguous = nbytes == 0 or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) * itemsize
        for axis, stride in enumerate(interface.get("strides") or ())
    )
    # Before version 3 an array could not name its stream, and the legacy one is the likeliest.
    producer = interface.get("stream") if interface.get("version", 0) >= 3 else _LEGACY_STREAM
    return Operand(address, nbytes, value, producer), is_contiguous, read_only


def require_reachable(queue: Queue, *operands: Operand) -> None:
    for side in operands:
        if side.buffer is not None and address_space(side.buffer.pool.device) != address_space(queue.device):
            raise ValueError(f"memory of {side.buffer.pool.device!r} cannot be reached from {queue.device!r}")


def choose_queue(stream: StreamLike | None, *operands: Operand) -> Queue:
    """`stream`; or else the own stream of the first operand in device memory, or of the first that has one."""
    buffers = [side.buffer for side in operands if side.buffer is not None]
    buffers.sort(key=lambda buffer: buffer.pool.kind == "pinned")
    if stream is None and buffers:
        return buffers[0]._queue()
    if isinstance(stream, Stream):
        return Queue.on(stream.device, stream)
    if stream is None:
        stream = next((side.producer for side in operands if side.producer is not None), None)
    return Queue.on(buffers[0].pool.device if buffers else current_device(), stream)
