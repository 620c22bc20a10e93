import harness
import pytest
import rmm
from cuda.bindings import driver
from harness import BLOCK, MIB, call
from rmm.pylibrmm.stream import CudaStreamFlags, Stream

import gpualloc

gpualloc.install("rmm")
gpualloc.install("rmm")
STARTED_BY_INSTALL = harness.cuda_has_started()


@pytest.fixture
def pool():
    with harness.fresh_default_pool() as pool:
        yield pool


def empty(nbytes):
    return rmm.DeviceBuffer(size=nbytes)


def new_stream():
    stream = Stream(flags=CudaStreamFlags.NON_BLOCKING)
    return stream, stream.__cuda_stream__()[1]


def test_installing_does_not_start_cuda():
    assert not STARTED_BY_INSTALL


def test_buffers_come_from_the_pool(pool):
    buffer = rmm.DeviceBuffer.to_device(b"gpualloc" * 128)
    assert pool.stats().live_bytes == 1024
    buffer.resize(MIB)
    assert pool.stats().live_bytes == MIB
    assert buffer.tobytes()[:1024] == b"gpualloc" * 128
    assert empty(0).size == 0


def test_out_of_memory(pool):
    harness.check_out_of_memory(pool, empty, MemoryError)


def test_follows_the_default_pool(pool):
    harness.check_follows_the_default_pool(pool, empty)


@pytest.mark.parametrize("same_stream", [True, False], ids=["freed_where_allocated", "freed_on_another_stream"])
def test_reuse_waits_for_the_stream_of_the_free(pool, same_stream):
    resource = rmm.mr.get_current_device_resource()
    (reader, reader_handle), (writer, writer_handle) = new_stream(), new_stream()
    address = resource.allocate(BLOCK, reader if same_stream else writer)
    with harness.slow_reader(address, reader_handle):
        resource.deallocate(address, BLOCK, reader)
        second = rmm.DeviceBuffer(size=BLOCK, stream=writer)
        harness.fill(second.ptr, 2, BLOCK, writer_handle)


def test_a_stream_destroyed_right_after_the_free(pool):
    stream, handle = new_stream()
    first = rmm.DeviceBuffer(size=BLOCK, stream=stream)
    with harness.slow_reader(first.ptr, handle):
        del first, stream
        stream, handle = new_stream()
        second = rmm.DeviceBuffer(size=BLOCK, stream=stream)
        harness.fill(second.ptr, 2, BLOCK, handle)


def test_a_graph_keeps_its_temporary(pool):
    stream, handle = new_stream()
    call(driver.cuStreamBeginCapture, handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    temporary = rmm.DeviceBuffer(size=MIB, stream=stream)
    harness.fill(temporary.ptr, 2, MIB, handle)
    del temporary
    graph = call(driver.cuGraphInstantiate, call(driver.cuStreamEndCapture, handle), 0)
    sentinel = rmm.DeviceBuffer(size=MIB, stream=stream)
    harness.fill(sentinel.ptr, 7, MIB, handle)
    call(driver.cuGraphLaunch, graph, handle)
    assert harness.distinct_bytes(sentinel.ptr, MIB) == {7}
