"""What the checks of every library share. GPU work goes through the driver, so it needs none of those libraries."""

import gc
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from cuda.bindings import driver
from kernels import kernels_for

import gpualloc

MIB = 1 << 20
BLOCK = 64 * MIB  # one fits in the pools below, and two do not
LIMIT = 96 * MIB


def call(function, *args):
    status, *results = function(*args)
    assert not status, f"{function.__name__}: {status!r}"
    return results[0] if results else None


def cuda_has_started():
    try:
        return driver.cuCtxGetCurrent()[0] != driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
    except RuntimeError:  # there is no driver
        return False


@contextmanager
def fresh_default_pool(device=0, **settings):
    """A new default pool, which must be sound and empty afterwards."""
    pool = gpualloc.Pool(device, **{"limit": LIMIT, **settings})
    gpualloc.set_default_pool(pool)
    yield pool
    gc.collect()
    pool.check()
    assert pool.stats().live_blocks == 0


def spin_kernel():
    """A function that keeps a stream busy for half a second. Loading it may wait for the GPU, so do that first."""
    return partial(kernels_for(gpualloc.current_device()).delay, ms=500)


def is_busy(stream):
    return driver.cuStreamQuery(stream)[0] == driver.CUresult.CUDA_ERROR_NOT_READY


def fill(address, value, nbytes, stream):
    call(driver.cuMemsetD8Async, address, value, nbytes, stream)


def distinct_bytes(address, nbytes):
    host = np.empty(nbytes, np.uint8)
    call(driver.cuCtxSynchronize)
    call(driver.cuMemcpyDtoH, host, address, nbytes)
    return set(np.unique(host).tolist())


@contextmanager
def slow_reader(address, stream):
    """Reads `address` on `stream` late. The body frees and overwrites it; the reader must still see the old bytes."""
    spin = spin_kernel()
    witness = call(driver.cuMemAlloc, MIB)
    fill(address, 1, BLOCK, stream)
    call(driver.cuMemcpyDtoDAsync, witness, address, MIB, stream)  # a first copy may load code, which waits
    call(driver.cuCtxSynchronize)
    spin(stream)
    call(driver.cuMemcpyDtoDAsync, witness, address, MIB, stream)
    assert is_busy(stream)
    yield
    assert distinct_bytes(witness, MIB) == {1}
    call(driver.cuMemFree, witness)


def check_out_of_memory(pool, allocate, error_type):
    """The callback gets its chance, and when it has nothing left to free the library's error carries our message."""
    spare = [allocate(BLOCK)]
    requests = []

    def free_spare(_, nbytes):
        requests.append(nbytes)
        had_one = bool(spare)
        spare.clear()
        return had_one

    pool.on_out_of_memory = free_spare
    second = allocate(BLOCK)
    assert requests == [BLOCK]
    with pytest.raises(error_type, match=f"gpualloc is out of memory.*{BLOCK} bytes"):
        allocate(BLOCK)
    assert requests == [BLOCK, BLOCK]
    del second
    allocate(BLOCK)


def check_follows_the_default_pool(pool, allocate):
    first = allocate(MIB)
    with fresh_default_pool(pool.device) as later:
        second = allocate(2 * MIB)
        assert (pool.stats().live_bytes, later.stats().live_bytes) == (MIB, 2 * MIB)
        del first, second
    assert pool.stats().live_bytes == 0
