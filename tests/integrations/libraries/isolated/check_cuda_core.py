from concurrent.futures import ThreadPoolExecutor

import harness
import pytest
from cuda.core import Device, DeviceMemoryResource
from cuda.core._utils.cuda_utils import CUDAError
from harness import BLOCK, MIB

import gpualloc

gpualloc.install("cuda.core")
gpualloc.install("cuda.core")
STARTED_BY_INSTALL = harness.cuda_has_started()


@pytest.fixture
def pool():
    Device(0).set_current()
    with harness.fresh_default_pool() as pool:
        yield pool


def empty(nbytes, stream=None):
    device = Device(0)
    return device.allocate(nbytes, stream=device.default_stream if stream is None else stream)


def test_installing_does_not_start_cuda():
    assert not STARTED_BY_INSTALL


def test_buffers_come_from_the_pool(pool):
    stream = Device(0).create_stream()
    buffer = empty(MIB, stream)
    assert (buffer.size, buffer.device_id, buffer.is_device_accessible) == (MIB, 0, True)
    assert not buffer.is_host_accessible
    buffer.fill(5, stream=stream)
    copy = buffer.copy_to(stream=stream)
    assert pool.stats().live_bytes == 2 * MIB
    buffer.close()
    assert pool.stats().live_bytes == MIB
    assert harness.distinct_bytes(int(copy.handle), MIB) == {5}
    assert empty(0).size == 0


def test_other_threads_get_the_pool_unless_they_choose_otherwise(pool):
    def work():
        device = Device(0)
        device.set_current()
        ours = empty(MIB)
        device.memory_resource = DeviceMemoryResource(device)
        theirs = empty(2 * MIB)
        return ours.size + theirs.size, pool.stats().live_bytes

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(work).result() == (3 * MIB, MIB)


def test_out_of_memory(pool):
    harness.check_out_of_memory(pool, empty, CUDAError)


def test_follows_the_default_pool(pool):
    harness.check_follows_the_default_pool(pool, empty)


@pytest.mark.parametrize("close_first_stream", [False, True])
@pytest.mark.parametrize("same_stream", [True, False], ids=["freed_where_allocated", "freed_on_another_stream"])
def test_reuse_waits_for_the_stream_of_the_free(pool, same_stream, close_first_stream):
    first_stream, other, writer = (Device(0).create_stream() for _ in range(3))
    reader = first_stream if same_stream else other
    first = empty(BLOCK, first_stream)
    with harness.slow_reader(int(first.handle), int(reader.handle)):
        if close_first_stream:
            first_stream.close()
        first.close(None if same_stream else other)
        second = empty(BLOCK, writer)
        harness.fill(int(second.handle), 2, BLOCK, int(writer.handle))


def test_a_graph_keeps_its_temporary(pool):
    stream = Device(0).create_stream()
    builder = stream.create_graph_builder().begin_building()
    temporary = empty(MIB, builder)
    temporary.fill(2, stream=builder)
    temporary.close()
    graph = builder.end_building().complete()
    sentinel = empty(MIB, stream)
    sentinel.fill(7, stream=stream)
    graph.launch(stream)
    assert harness.distinct_bytes(int(sentinel.handle), MIB) == {7}
    assert pool.stats().graph_bytes >= MIB
