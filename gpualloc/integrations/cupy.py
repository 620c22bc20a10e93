"""CuPy's device and pinned memory, from the default pools."""

import os
from typing import Any

import cupy

from gpualloc import Buffer, OutOfMemoryError, Pool, default_pool, mem_info
from gpualloc._base.sizes import LARGEST_SIZE
from gpualloc._pools.defaults import set_cap
from gpualloc.integrations._cupy_allocator import Allocator
from gpualloc.integrations._first_use import LinkedPools, adopt_cap

__all__ = ["install"]

_CUDA_ERROR_MEMORY_ALLOCATION = 2


def install() -> None:
    """Hooks CuPy. It is never too late: arrays that exist already keep the memory they have."""
    if not isinstance(cupy.get_default_memory_pool(), _DevicePool):
        # Scripts, and CuPy's own FFT planner, ask these two for statistics and to give memory back.
        cupy._default_memory_pool = _DevicePool(cupy.get_default_memory_pool())
        cupy._default_pinned_memory_pool = _PinnedPool(cupy.get_default_pinned_memory_pool())
    cupy.cuda.memory.OutOfMemoryError.__reduce__ = _reduce_with_message
    cupy.cuda.set_allocator(_allocator.malloc)
    cupy.cuda.set_pinned_memory_allocator(_allocate_pinned)
    if _has_context():
        cupy.get_default_memory_pool().former.free_all_blocks()
        cupy.get_default_pinned_memory_pool().former.free_all_blocks()


def _has_context() -> bool:
    try:
        return bool(cupy.cuda.driver.ctxGetCurrent())
    except RuntimeError:  # no driver, or it has not been initialised
        return False


def _cap_in_bytes(pool: Pool, size: float | None, fraction: float | None) -> int | None:
    if fraction is not None:
        if size is not None:
            raise ValueError("give set_limit a size or a fraction, not both")
        if not 0 <= fraction <= 1:
            raise ValueError(f"a memory limit's fraction is from 0 to 1, not {fraction}")
        size = mem_info(pool.device).total * fraction
    if size is not None and size < 0:
        raise ValueError(f"a memory limit cannot be negative, but got {size}")
    return min(int(size or 0), LARGEST_SIZE) or None  # CuPy takes floats, and 0 for no limit


def _adopt_environment(pool: Pool) -> None:
    """As late as CuPy's own pool reads it, since a script may set the variable after its imports."""
    try:
        adopt_cap(pool, "cupy", _cap_in_bytes(pool, **cupy.cuda.memory._parse_limit_string()))
    except ValueError as error:
        text = os.environ.get("CUPY_GPU_MEMORY_LIMIT")
        raise ValueError(f"CUPY_GPU_MEMORY_LIMIT must be a number of bytes or a percentage, not {text!r}") from error


_pool_of = LinkedPools(_adopt_environment)


def _current_pool() -> Pool:
    return _pool_of(cupy.cuda.runtime.getDevice())


def _pinned_pool() -> Pool:
    return default_pool(cupy.cuda.runtime.getDevice(), kind="pinned")


def _as_cupy_error(error: OutOfMemoryError) -> BaseException:
    translated: BaseException = cupy.cuda.memory.OutOfMemoryError(
        error.requested_bytes, error.stats.reserved_bytes, error.limit or 0
    )
    translated.args = (str(error),)
    return translated


def _reduce_with_message(error: BaseException) -> tuple[Any, ...]:
    """CuPy pickles only the error's three numbers, and words a message of its own from them."""
    return *_reduce_error(error)[:2], {"args": error.args}


_reduce_error = cupy.cuda.memory.OutOfMemoryError.__reduce__
_allocator = Allocator(cupy.cuda, _as_cupy_error, _pool_of)


class _PinnedMemory:
    """What a PinnedMemoryPointer expects of the memory it points into."""

    __slots__ = ("_buffer", "ptr", "size")

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self.ptr = buffer.ptr
        self.size = buffer.nbytes

    def __int__(self) -> int:
        return self.ptr


def _allocate_pinned(size: int) -> Any:
    try:
        buffer = _pinned_pool().allocate(size, cupy.cuda.get_current_stream())
    except OutOfMemoryError as error:
        # On exactly this error CuPy falls back to a synchronous transfer.
        translated = cupy.cuda.runtime.CUDARuntimeError(_CUDA_ERROR_MEMORY_ALLOCATION)
        translated.args = (str(error),)
        raise translated from error
    return cupy.cuda.PinnedMemoryPointer(_PinnedMemory(buffer), 0)


class _DevicePool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """The current device's default pool, with the methods of CuPy's. Its figures cover every library."""

    def __init__(self, former: Any) -> None:
        super().__init__()
        self.former = former  # arrays made before `install` still go back to it
        self.malloc = _allocator.malloc  # `set_allocator(pool.malloc)` then adds no Python call

    def free_all_blocks(self, stream: object = None) -> None:
        self.former.free_all_blocks()
        _current_pool().trim()

    def n_free_blocks(self) -> int:
        return _current_pool().snapshot()._count_idle_blocks()

    def used_bytes(self) -> int:
        return _current_pool().stats().live_bytes

    def free_bytes(self) -> int:
        stats = _current_pool().stats()
        return stats.reserved_bytes - stats.live_bytes

    def total_bytes(self) -> int:
        return _current_pool().stats().reserved_bytes

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        pool = _current_pool()
        set_cap(pool, "cupy", _cap_in_bytes(pool, size, fraction))

    def get_limit(self) -> int:
        return _current_pool().limit or 0


class _PinnedPool(cupy.cuda.PinnedMemoryPool):  # type: ignore[misc]
    """The current device's default pinned pool, with the methods of CuPy's."""

    def __init__(self, former: Any) -> None:
        super().__init__()
        self.former = former
        self.malloc = _allocate_pinned

    def free_all_blocks(self) -> None:
        self.former.free_all_blocks()  # also makes CuPy drop the buffers of transfers that have finished
        _pinned_pool().trim()

    def n_free_blocks(self) -> int:
        return _pinned_pool().snapshot()._count_idle_blocks()
