import harness
import numpy as np
import pycuda.autoinit  # noqa: F401  (makes a context that is not the primary one)
import pytest
from harness import BLOCK, MIB
from pycuda import driver, gpuarray
from pycuda.compiler import SourceModule

import gpualloc
from gpualloc.integrations.pycuda import DeviceMemoryPool


@pytest.fixture
def pool():
    with harness.fresh_default_pool(device=None) as pool:
        yield pool


def test_the_default_pool_belongs_to_pycudas_context():
    gpualloc.default_pool(0).allocate(MIB)  # the primary context's
    allocate = DeviceMemoryPool().allocate
    stream = driver.Stream()
    first = allocate(BLOCK)
    assert gpualloc.default_pool().stats().live_bytes == BLOCK
    assert gpualloc.default_pool().allocate(MIB, stream.handle).nbytes == MIB
    with harness.slow_reader(int(first), stream.handle):
        first.free()
        second = allocate(BLOCK)
        harness.fill(int(second), 2, BLOCK, 0)


def test_arrays_copies_and_kernel_arguments(pool):
    memory = DeviceMemoryPool()
    host = np.arange(256, dtype="f4")
    array = gpuarray.to_gpu(host, allocator=memory.allocate)
    assert (memory.active_blocks, memory.active_bytes, pool.stats().live_bytes) == (1, 1024, 1024)
    kernel = SourceModule("__global__ void twice(float *a) { a[threadIdx.x] *= 2; }").get_function("twice")
    kernel(array, block=(256, 1, 1))
    kernel(array.gpudata, block=(256, 1, 1))
    kernel.prepare("P").prepared_call((1, 1), (256, 1, 1), array.gpudata)
    np.testing.assert_array_equal(array.copy()[128:].get(), 8 * host[128:])


def test_out_of_memory(pool):
    harness.check_out_of_memory(pool, DeviceMemoryPool().allocate, driver.MemoryError)


def test_follows_the_default_pool(pool):
    harness.check_follows_the_default_pool(pool, DeviceMemoryPool().allocate)


def test_reuse_on_another_stream_waits_for_the_first(pool):
    reader, writer = driver.Stream(), driver.Stream()
    first = DeviceMemoryPool().allocate(BLOCK)
    with harness.slow_reader(int(first), reader.handle):
        del first
        second = DeviceMemoryPool().allocate(BLOCK)
        harness.fill(int(second), 2, BLOCK, writer.handle)


def test_free_held(pool):
    memory = DeviceMemoryPool()
    memory.allocate(BLOCK).free()
    assert memory.managed_bytes >= BLOCK
    memory.free_held()
    assert memory.managed_bytes == 0
