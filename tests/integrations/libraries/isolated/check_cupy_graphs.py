import gc
import time

import cupy
import harness
import pytest
from harness import MIB

import gpualloc

gpualloc.install("cupy")
COUNT = MIB // 4


@pytest.fixture
def pool():
    (cupy.ones(1, "f4") * 2 + 1).get()  # compiles the kernels before any capture
    with harness.fresh_default_pool() as pool:
        yield pool


@pytest.fixture(params=[False, True], ids=["blocking", "non_blocking"])
def stream(request):
    stream = cupy.cuda.Stream(non_blocking=request.param)
    yield stream
    if stream.is_capturing():  # a failed check must not fail the next
        stream.end_capture()


def values(array):
    return harness.distinct_bytes(array.data.ptr, array.nbytes) if array.dtype == "u1" else set(array.get().tolist())


def graph_bytes_once_released(pool):
    """The driver reports a graph's end from a thread of its own."""
    gc.collect()
    cupy.cuda.Device().synchronize()
    for _ in range(200):
        pool.trim()
        if not pool.stats().graph_bytes:
            break
        time.sleep(0.01)
    return pool.stats().graph_bytes


@pytest.mark.parametrize("mode", ["Relaxed", "Global"])
@pytest.mark.parametrize("nbytes", [4096, 8 * MIB])
def test_replays_leave_later_allocations_alone(pool, stream, mode, nbytes):
    with stream:
        source = cupy.ones(nbytes // 4, "f4")
        stream.begin_capture(getattr(cupy.cuda.runtime, f"streamCaptureMode{mode}"))
        result = source * 2 + 1  # the product is a temporary, freed during the capture
        graph = stream.end_capture()
        assert pool.stats().graph_bytes >= nbytes

        pool.trim()
        sentinels = [cupy.full(nbytes, 7, "u1") for _ in range(2)]
        scratch = gpualloc.scratch(nbytes, stream, pool)
        harness.fill(scratch.ptr, 9, nbytes, stream.ptr)
        for value in range(3):
            source.fill(value)
            graph.launch(stream)
            assert values(result) == {value * 2 + 1}
        assert [values(sentinel) for sentinel in sentinels] == [{7}, {7}]
        assert harness.distinct_bytes(scratch.ptr, nbytes) == {9}


def test_a_destroyed_graph_gives_its_memory_back(pool, stream):
    with stream:
        source = cupy.ones(COUNT, "f4")
        stream.begin_capture()
        result = source * 2 + 1
        graph = stream.end_capture()
        graph.launch(stream)
        assert pool.stats().graph_bytes >= MIB
        del graph
        assert graph_bytes_once_released(pool) == 0
        assert values(result) == {3}  # it outlives its graph
        del source, result
    stream.synchronize()
    pool.trim()
    assert pool.stats().reserved_bytes == 0


def test_frees_and_trims_do_not_break_a_capture(pool, stream):
    on_null = cupy.ones(COUNT, "f4")
    with cupy.cuda.Stream(non_blocking=True):
        on_other = cupy.ones(COUNT, "f4")
    with stream:
        source, on_same = cupy.ones(COUNT, "f4"), cupy.ones(COUNT, "f4")
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        del on_null, on_other, on_same
        pool.trim()
        result = source * 2 + 1
        graph = stream.end_capture()
        graph.launch(stream)
        assert values(result) == {3}


def test_a_side_stream_that_joins_the_capture(pool, stream):
    side = cupy.cuda.Stream(non_blocking=True)
    with stream:
        source = cupy.ones(COUNT, "f4")
        stream.begin_capture()
        side.wait_event(stream.record())
        with side:
            result = source * 2 + 1
        stream.wait_event(side.record())
        graph = stream.end_capture()
    with side:
        sentinel = cupy.full(MIB, 7, "u1")
    side.synchronize()
    graph.launch(stream)
    assert values(sentinel) == {7}
    assert values(result) == {3}
