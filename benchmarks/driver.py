"""The CUDA driver calls that the benchmarks make for themselves, apart from any allocator."""

import functools
from typing import Any

LARGEST_RELEASE_THRESHOLD = 2**64 - 1


def api() -> Any:
    from cuda.bindings import driver  # a simulated run never loads it

    return driver


def call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(api(), name)(*arguments)
    if int(status):
        raise RuntimeError(f"{name} gave {status!r}")
    return results[0] if len(results) == 1 else results


@functools.cache
def gpu() -> Any:
    call("cuInit", 0)
    return call("cuDeviceGet", 0)


@functools.cache
def _primary_context() -> Any:
    return call("cuDevicePrimaryCtxRetain", gpu())


def make_current() -> None:
    call("cuCtxSetCurrent", _primary_context())


@functools.cache
def lasting_stream(number: int) -> int:
    """Never destroyed, since PyTorch and RMM keep the handles that they have seen."""
    return int(call("cuStreamCreate", int(api().CUstream_flags.CU_STREAM_NON_BLOCKING)))


def reset_async_pool() -> None:
    """Empties cuMemAllocAsync's pool, and from then on lets it keep all that it takes."""
    pool, attributes, number = call("cuDeviceGetMemPool", gpu()), api().CUmemPool_attribute, api().cuuint64_t
    call("cuCtxSynchronize")
    call("cuMemPoolTrimTo", pool, 0)
    call("cuMemPoolSetAttribute", pool, attributes.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, number(LARGEST_RELEASE_THRESHOLD))
    call("cuMemPoolSetAttribute", pool, attributes.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, number(0))


def async_pool_peak() -> int:
    peak = api().CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
    return int(call("cuMemPoolGetAttribute", call("cuDeviceGetMemPool", gpu()), peak))
