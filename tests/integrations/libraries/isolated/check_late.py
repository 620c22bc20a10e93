"""Each check uses a library before installing into it."""

import cupy
import harness
import pytest
from cuda.core import Device
from harness import BLOCK, MIB
from numba import cuda

import gpualloc


def test_numba_says_that_it_is_too_late():
    cuda.device_array(16)
    with pytest.raises(RuntimeError, match=r"too late.*gpualloc run"):
        gpualloc.install("numba")


def test_cupy_gives_up_its_cache_and_keeps_its_arrays():
    own_pool = cupy.get_default_memory_pool()
    old = cupy.full(MIB, 3, "u1")
    cupy.empty(BLOCK, "u1")
    assert own_pool.total_bytes() > BLOCK
    gpualloc.install("cupy")
    assert own_pool.total_bytes() == MIB
    with harness.fresh_default_pool() as pool:
        new = old.copy()
        assert pool.stats().live_bytes == MIB
        assert harness.distinct_bytes(new.data.ptr, MIB) == {3}
        del old, new
        cupy.get_default_memory_pool().free_all_blocks()
    assert own_pool.total_bytes() == 0


def test_cuda_core_changes_over_and_takes_turns_with_cupy():
    device = Device(0)
    device.set_current()
    stream = device.create_stream()
    old = device.allocate(MIB, stream=stream)
    gpualloc.install("cuda.core", "cupy")
    with harness.fresh_default_pool() as pool:
        old.close()
        first = device.allocate(BLOCK, stream=stream)
        assert pool.stats().live_bytes == BLOCK
        with harness.slow_reader(int(first.handle), int(stream.handle)):
            first.close()
            cupy.full(BLOCK, 2, "u1")
