"""Typed views of Buffers, for other libraries to take without a copy."""

import math
import operator
from collections.abc import Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, final

from gpualloc._base.types import StreamLike
from gpualloc._objects.buffer import Buffer
from gpualloc._objects.dlpack import export
from gpualloc._objects.dtypes import BFloat16, dlpack_type, parse_dtype
from gpualloc._objects.queue import Queue

if TYPE_CHECKING:
    import numpy

Shape = SupportsIndex | Iterable[SupportsIndex]

_DLPACK_CPU = 1, 0
_DLPACK_DEVICE_TYPES = {"device": 2, "pinned": 3, "managed": 13}
_DLPACK_ALIGNMENT = 256
_NO_WAIT = -1
_LEGACY_STREAM = 1


class _Allocator(Protocol):
    def allocate(self, nbytes: int, stream: StreamLike | None) -> Buffer: ...


@final
class Array:
    """A share of a Buffer with a shape and a dtype, in C order. It has no arithmetic: hand it to a library."""

    __slots__ = ("__weakref__", "_buffer", "_dtype", "_shape")
    _buffer: Buffer
    _shape: tuple[int, ...]
    _dtype: "numpy.dtype[Any] | BFloat16"

    def __init__(self) -> None:
        raise TypeError("an Array comes from Pool.empty or Buffer.as_array")

    @property
    def buffer(self) -> Buffer:
        """The array's own share: freeing it ends the array, though not what was exported by DLPack or to NumPy."""
        return self._buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> "numpy.dtype[Any] | BFloat16":
        return self._dtype

    @property
    def ptr(self) -> int:
        return self._buffer.ptr

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if isinstance(self._dtype, BFloat16):
            raise AttributeError("the CUDA Array Interface cannot describe bfloat16: use DLPack")
        self._expect_consumer()
        layout = {"shape": self._shape, "typestr": self._dtype.str, "descr": self._dtype.descr}
        return self._buffer.__cuda_array_interface__ | layout

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "numpy.ndarray[Any, Any]":
        import numpy

        if self._buffer.pool.kind == "device":
            raise TypeError(
                "NumPy cannot view device memory: copy it with numpy.from_dlpack(array, device='cpu') or "
                "array.buffer.copy_to, or allocate from a pool of kind 'pinned' or 'managed'"
            )
        if isinstance(self._dtype, BFloat16):
            raise TypeError("NumPy has no bfloat16: use DLPack, or array.buffer.as_array('uint16') for the bits")
        self._wait_on_host()
        # NumPy would take a null address for a missing one.
        layout = {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": (self.ptr or 1, False)}
        owner = SimpleNamespace(__array_interface__=layout, share=self._buffer.view())
        view = numpy.asarray(owner).view(self._dtype).reshape(self._shape)
        if copy is False and dtype is not None and dtype != view.dtype:
            raise ValueError(f"{view.dtype} cannot become {dtype} without a copy")
        return view.astype(view.dtype if dtype is None else dtype, copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        pool = self._buffer.pool
        return _DLPACK_DEVICE_TYPES[pool.kind], 0 if pool.kind == "pinned" else pool.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: StreamLike | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A capsule. `stream`, the consumer's, is made to wait for the array's own; -1 asks for no wait.

        If `dl_device` is the CPU, the host waits instead, and device memory is copied.
        """
        item_type, pool = dlpack_type(self._dtype), self._buffer.pool
        versioned = max_version is not None and max_version[0] >= 1
        asked = None if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        # Only a versioned capsule can tell a consumer who left the choice to us that it has a copy.
        if asked == _DLPACK_CPU and pool.kind == "device" and (copy or (copy is None and versioned)):
            host = self._copy_to_host()
            return export(host, host.ctypes.data, self._shape, item_type, asked, versioned=versioned, copied=True)
        device = self._capsule_device(asked)
        array = self._copy() if copy else self
        if asked == _DLPACK_CPU or (stream is None and pool.kind != "device"):
            array._wait_on_host()
        elif stream != _NO_WAIT:
            consumer, own = Queue.on(pool.device, stream), Queue.of(array._buffer)
            # A graph cannot wait for work from outside; whoever began the capture has had to order that.
            if not consumer.follow(own) and own.is_tied_to_capture() and not consumer.is_tied_to_capture():
                raise BufferError("the array's stream is capturing a graph, and the consumer's stream is not")
        array._expect_consumer()
        share = array._buffer.view()
        return export(share, share.ptr, self._shape, item_type, device, versioned=versioned, copied=bool(copy))

    def _capsule_device(self, asked: tuple[int, int] | None) -> tuple[int, int]:
        pool, own = self._buffer.pool, self.__dlpack_device__()
        choices = {
            "device": [own],
            "pinned": [_DLPACK_CPU, own],  # PyTorch refuses a capsule that says pinned, and labels its own this way
            "managed": [own, _DLPACK_CPU, (_DLPACK_DEVICE_TYPES["device"], pool.device.ordinal)],
        }[pool.kind]
        device = choices[0] if asked is None else asked
        if device not in choices:
            hint = " without copy=True" if device == _DLPACK_CPU else ""
            raise BufferError(
                f"{pool.kind} memory of {pool.device!r} cannot be exported to DLPack device {device}{hint}"
            )
        return device

    def _expect_consumer(self) -> None:
        """A consumer's stream may be dead by the free. The legacy one never is, and follows every blocking stream."""
        own = Queue.of(self._buffer)
        if own.handle != _LEGACY_STREAM and not own.is_tied_to_capture():
            self._buffer.record_stream(_LEGACY_STREAM)

    def _wait_on_host(self) -> None:
        own = Queue.of(self._buffer)
        if not own.is_tied_to_capture():
            own.synchronize()

    def _copy(self) -> "Array":
        twin = empty(self._buffer.pool, self._shape, self._dtype, self._buffer.stream)
        if self.nbytes:
            Queue.of(self._buffer).copy(twin.ptr, self.ptr, self.nbytes)
        return twin

    def _copy_to_host(self) -> "numpy.ndarray[Any, Any]":
        import numpy

        if Queue.of(self._buffer).is_tied_to_capture():
            raise BufferError("the array cannot be copied to the host while its stream captures a graph")
        padded = numpy.empty(self.nbytes + _DLPACK_ALIGNMENT, "u1")
        return self._buffer.copy_to(padded[-padded.ctypes.data % _DLPACK_ALIGNMENT :])

    def __reduce__(self) -> str:
        raise TypeError("an Array cannot be pickled or copied: copy its bytes with array.buffer.copy_to")

    def __repr__(self) -> str:
        return f"<gpualloc.Array {self._shape} of {self._dtype} over {self._buffer!r}>"


def empty(pool: _Allocator, shape: Shape, dtype: Any, stream: StreamLike | None) -> Array:
    extents, item = _parse_shape(shape), parse_dtype(dtype)
    return _new_array(pool.allocate(math.prod(extents) * item.itemsize, stream), extents, item)


def array_over(buffer: Buffer, dtype: Any, shape: Shape | None) -> Array:
    item = parse_dtype(dtype)
    if shape is None and buffer.nbytes % item.itemsize:
        raise ValueError(f"{buffer.nbytes} bytes are not a whole number of {item} items")
    extents = _parse_shape(buffer.nbytes // item.itemsize if shape is None else shape)
    nbytes = math.prod(extents) * item.itemsize
    if nbytes > buffer.nbytes:
        raise ValueError(f"shape {extents} of {item} needs {nbytes} bytes, and the buffer has {buffer.nbytes}")
    if buffer.ptr % item.alignment:
        raise ValueError(f"{item} needs an address that is a multiple of {item.alignment}, not {buffer.ptr:#x}")
    return _new_array(buffer.view(0, nbytes), extents, item)


def _new_array(share: Buffer, shape: tuple[int, ...], dtype: "numpy.dtype[Any] | BFloat16") -> Array:
    array = object.__new__(Array)
    array._buffer, array._shape, array._dtype = share, shape, dtype
    return array


def _parse_shape(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise TypeError(f"a shape is an integer or a sequence of integers, not {shape!r}") from None
    if any(extent < 0 for extent in extents):
        raise ValueError(f"a shape cannot have a negative extent, but got {extents}")
    if math.prod(filter(None, extents)).bit_length() > 63:
        raise OverflowError(f"shape {extents} has too many items")
    return extents
