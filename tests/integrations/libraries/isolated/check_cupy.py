import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import cupy
import cupyx
import harness
import numpy as np
import pytest
from harness import BLOCK, LIMIT, MIB

import gpualloc

gpualloc.install("cupy")
gpualloc.install("cupy")
STARTED_BY_INSTALL = harness.cuda_has_started()


@pytest.fixture
def pool():
    with harness.fresh_default_pool() as pool:
        yield pool


def empty(nbytes):
    return cupy.empty(nbytes, "u1")


def test_installing_does_not_start_cuda():
    assert not STARTED_BY_INSTALL


def test_arrays_come_from_the_pool():
    array = cupy.arange(1024, dtype="f8")
    assert gpualloc.default_pool(0).stats().live_bytes == 8192
    tail = array[512:]
    del array
    assert float((tail * 2).sum()) == 2 * sum(range(512, 1024))
    assert empty(0).data.ptr == 0


def test_library_routines_with_workspaces(pool):
    host = np.random.default_rng(0).random((64, 64))
    array = cupy.asarray(host)
    np.testing.assert_allclose((array @ array).get(), host @ host)
    np.testing.assert_array_equal(cupy.sort(array.ravel()).get(), np.sort(host.ravel()))


def test_arrays_can_back_textures(pool):
    texture, runtime = cupy.cuda.texture, cupy.cuda.runtime
    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    for _, array in [(pool.allocate(256), cupy.empty(64, "f4")) for _ in range(4)]:
        resource = texture.ResourceDescriptor(
            runtime.cudaResourceTypeLinear, arr=array, chDesc=channel, sizeInBytes=256
        )
        assert texture.TextureObject(resource, texture.TextureDescriptor(readMode=runtime.cudaReadModeElementType)).ptr


def test_out_of_memory(pool):
    harness.check_out_of_memory(pool, empty, cupy.cuda.memory.OutOfMemoryError)


def test_a_limit_in_the_environment_holds_and_its_error_can_be_pickled(pool, monkeypatch):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", str(32 * MIB))
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError) as caught:
        empty(BLOCK)
    assert "a limit of 32.00 MiB" in str(pickle.loads(pickle.dumps(caught.value)))


def test_follows_the_default_pool(pool):
    harness.check_follows_the_default_pool(pool, empty)


@pytest.mark.parametrize("reader_kind", ["null", "per_thread", "blocking", "non_blocking", "external"])
def test_reuse_on_another_stream_waits_for_the_first(pool, reader_kind):
    cupy.cuda.Device(0).synchronize()
    owner = cupy.cuda.Stream(non_blocking=reader_kind != "blocking")
    reader = {
        "null": cupy.cuda.Stream.null,
        "per_thread": cupy.cuda.Stream.ptds,
        "external": cupy.cuda.Stream.from_external(owner),
    }.get(reader_kind, owner)
    writer = cupy.cuda.Stream(non_blocking=True)
    with reader:
        first = empty(BLOCK)
    with harness.slow_reader(first.data.ptr, reader.ptr):
        del first
        with writer:
            second = empty(BLOCK)
            harness.fill(second.data.ptr, 2, BLOCK, writer.ptr)


def test_a_stream_dropped_before_its_array(pool):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        first = empty(BLOCK)
    with harness.slow_reader(first.data.ptr, stream.ptr):
        del stream
        del first
        with cupy.cuda.Stream(non_blocking=True) as successor:
            second = empty(BLOCK)
            harness.fill(second.data.ptr, 2, BLOCK, successor.ptr)


def test_threads_with_their_own_streams(pool):
    def work(seed):
        with cupy.cuda.Stream.ptds if seed % 2 else cupy.cuda.Stream(non_blocking=True):
            total = cupy.zeros(MIB // 8, "f8")
            for _ in range(100):
                total = total + cupy.full(MIB // 8, seed, "f8")
            return set(total.get().tolist())

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [{100.0 * seed} for seed in range(4)]


def test_cupys_pool_object_reports_and_controls_ours(pool):
    face = cupy.get_default_memory_pool()
    array = empty(BLOCK)
    assert (face.used_bytes(), face.total_bytes()) == (BLOCK, pool.stats().reserved_bytes)
    del array
    assert face.free_bytes() >= BLOCK
    face.free_all_blocks()
    assert pool.stats().reserved_bytes == 0
    assert face.get_limit() == LIMIT
    face.set_limit(size=32 * MIB)
    try:
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            empty(BLOCK)
        with pool.allocate(BLOCK):
            assert empty(16 * MIB).nbytes == 16 * MIB
    finally:
        face.set_limit(0)


def test_pinned_memory_is_not_reused_while_a_copy_reads_it(pool):
    with harness.fresh_default_pool(kind="pinned") as pinned, cupy.cuda.Stream(non_blocking=True) as stream:
        spin = harness.spin_kernel()
        device = empty(MIB)
        host = cupyx.empty_pinned(MIB, "u1")
        assert pinned.stats().live_bytes == MIB
        host[:] = 1
        spin(stream.ptr)
        device.data.copy_from_host_async(host.ctypes.data, MIB)
        del host
        cupyx.empty_pinned(MIB, "u1")[:] = 2
        assert harness.distinct_bytes(device.data.ptr, MIB) == {1}


def test_uploads_fall_back_when_pinned_memory_runs_out(pool):
    host = np.arange(MIB, dtype="f8")
    with harness.fresh_default_pool(kind="pinned", limit=4 * MIB), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.testing.assert_array_equal(cupy.asarray(host).get(), host)
    assert any("gpualloc is out of memory" in str(warning.message) for warning in caught)
