"""A stand-in for `pycuda.tools.DeviceMemoryPool`. PyCUDA has no global hook, so it is passed as an allocator."""

from functools import cache
from typing import Any

from gpualloc import Buffer, OutOfMemoryError, Pool
from gpualloc._bridge.streams import any_stream
from gpualloc.integrations import _peers

__all__ = ["DeviceMemoryPool"]


class DeviceMemoryPool:
    """Allocates from `pool`, or from the default pool of the context that is current at each call."""

    def __init__(self, pool: Pool | None = None) -> None:
        if pool is not None and not isinstance(pool, Pool):
            raise TypeError(f"pool must be a gpualloc.Pool or None, not {type(pool).__name__}")
        self._given_pool = pool
        self._active_sizes: dict[int, int] = {}
        self._holding = True

    def allocate(self, size: int) -> Any:
        """Memory that PyCUDA takes wherever it takes a pointer. It goes back on `free()`, or when it is dropped."""
        try:
            buffer = self._pool.allocate(size, any_stream)
        except OutOfMemoryError as error:
            driver = _pycuda_driver()
            if driver is None:
                raise
            raise driver.MemoryError(str(error)) from error
        self._active_sizes[id(buffer)] = buffer.nbytes
        return _allocation_type()(self, buffer)

    __call__ = allocate

    def free_held(self) -> None:
        """Gives the pool's idle memory back to the driver."""
        self._pool._empty_cache()

    def stop_holding(self) -> None:
        """Does `free_held()` now, and after every later free."""
        self._holding = False
        self.free_held()

    @property
    def held_blocks(self) -> int:
        """The number of idle ranges in the pool."""
        return self._pool.snapshot()._count_idle_blocks()

    @property
    def active_blocks(self) -> int:
        """The number of live allocations made through this object."""
        return len(self._active_sizes)

    @property
    def managed_bytes(self) -> int:
        """The bytes that the pool has reserved, for every library."""
        return self._pool.stats().reserved_bytes

    @property
    def active_bytes(self) -> int:
        """The bytes of the live allocations made through this object."""
        return sum(self._active_sizes.copy().values())

    @property
    def _pool(self) -> Pool:
        return _peers.linked_pool(None) if self._given_pool is None else self._given_pool

    def _free(self, buffer: Buffer) -> None:
        pool = buffer.pool
        del self._active_sizes[id(buffer)]
        buffer.free()
        if not self._holding:
            pool._empty_cache()


class _Allocation:
    def __init__(self, origin: DeviceMemoryPool, buffer: Buffer) -> None:
        super().__init__()
        self._origin = origin
        self._buffer = buffer
        self._freed = False

    def get_pointer(self) -> int:
        return self._buffer.ptr

    __int__ = __index__ = get_pointer

    @property
    def gpudata(self) -> int:
        """How a kernel call recognises an argument."""
        return self._buffer.ptr

    def __len__(self) -> int:
        return self._buffer.nbytes

    def free(self) -> None:
        if self._freed:
            raise ValueError("this allocation has already been freed")
        self._freed = True
        self._origin._free(self._buffer)

    def __del__(self) -> None:
        if not self._freed:
            self.free()


def _pycuda_driver() -> Any:
    """None where PyCUDA cannot be imported, as on any machine without a driver: a simulated pool still works there."""
    try:
        from pycuda import driver
    except ImportError:
        return None
    return driver


def _make_allocation_type() -> type[_Allocation]:
    driver = _pycuda_driver()
    # PyCUDA's copies accept only subclasses of its own holder.
    return _Allocation if driver is None else type("Allocation", (_Allocation, driver.PointerHolderBase), {})


_allocation_type = cache(_make_allocation_type)
